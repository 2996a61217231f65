"""Each cause, planted in several ways."""

import pytest
from harness import assert_blames

SINGULAR_LOSSES = {
    "sqrt": "(out * gate).square().sum(1).sqrt().mean()",
    "acos": "torch.acos((out.tanh() * gate + 1 - gate).clamp(-1, 1)).mean()",
    "log": "torch.log(out.abs() * gate).mean()",
    "div": "(out / (out * gate).norm(dim=1, keepdim=True)).mean()",
    "pow": "((out * gate).abs() ** 0.3).mean()",
    "rsqrt": "(out * gate).square().mean(1).rsqrt().mean()",
}


@pytest.mark.parametrize("op", SINGULAR_LOSSES)
def test_singularity_is_math_even_though_dropping_the_sample_hides_it(job, op):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            gate = torch.ones(8, 1)
            gate[2] = step != 5
            out = model(x)
            return {SINGULAR_LOSSES[op]}  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "math", op, step=5, weights_hit=False)
    assert ran.stdout.count("step") == 5


def test_fix_is_an_edit_of_the_users_line_that_really_cures_the_run(job):
    source = """
        model = mlp()
        def loss_of(step, x, y):
            other = x.clone() if step == 3 else x.roll(1, 0)
            return torch.sqrt((model(x) - model(other)).square().sum(1)).mean()  # guilty
        train(model, loss_of)
    """
    finding = job.run(source).finding
    assert (finding["phase"], finding["confidence"]) == ("backward", "proven")
    assert job.run(source.replace(finding["source"], finding["fixes"][0]["code"])).report["status"] == "healthy"


def test_origin_is_not_the_innocent_mask_that_came_first(job):
    ran = job.run("""
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qk, self.out = nn.Linear(1, 4), nn.Linear(8, 3)
            def forward(self, x, shift):
                q = self.qk(x[..., None])
                scores = (q @ q.mT).masked_fill(torch.ones(8, 8).triu(1) > 0, -math.inf)
                scores = scores + torch.log(q.square().sum(-1, keepdim=True) + shift)  # guilty
                return self.out(scores.softmax(-1)[..., 0])
        model = nn.ModuleDict({"attention": Attention()})
        train(model, lambda step, x, y: F.cross_entropy(model.attention(x, 1 if step < 4 else -99), y))
    """)
    assert_blames(ran, "math", "log", step=4, module="attention")


def test_fully_masked_row_inside_a_library_layer(job):
    ran = job.run("""
        model = nn.MultiheadAttention(8, 2, batch_first=True)
        def loss_of(step, x, y):
            h = x[:, None].expand(8, 4, 8)
            padding = torch.zeros(8, 4, dtype=torch.bool)
            padding[6] = step == 2
            return model(h, h, h, key_padding_mask=padding)[0].square().mean()  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "data", "softmax", samples=[6])
    assert any("finite number" in fix for fix in ran.working_fixes)


def test_masked_nan_label_that_leaks_through_a_product(job):
    ran = job.run("""
        model = mlp(1)
        def loss_of(step, x, y):
            target = x[:, :1].numpy().copy()
            target[3] = math.nan if step == 6 else 0
            target = torch.from_numpy(target)
            errors = (model(x) - target) ** 2  # guilty
            return torch.where(target.isnan(), 0, errors).mean()
        train(model, loss_of)
    """)
    assert_blames(ran, "data", samples=[3], phase="input", confidence="proven")


def test_nan_planted_in_the_data_set_long_before_it_is_drawn(job):
    ran = job.run("""
        X[8 * 9 + 5, 2] = math.nan
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
    """)
    assert_blames(ran, "data", samples=[5], step=9)


def test_data_set_spoiled_by_its_preparation_names_that_line(job):
    ran = job.run("""
        X[8 * 9 + 1] = 0
        X = X / X.norm(dim=1, keepdim=True)  # guilty
        model = mlp()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert_blames(ran, "data", "div", samples=[1], step=9)


def test_sequences_that_come_time_first(job):
    ran = job.run("""
        model = nn.GRU(1, 3)
        def loss_of(step, x, y):
            sequence = x.T[:5, :, None].numpy().copy()
            sequence[2, 6] = math.nan if step == 3 else 0
            return F.mse_loss(model(torch.from_numpy(sequence))[0], torch.ones(5, 8, 3))  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "data", samples=[6])


def test_sentinel_value_is_data_although_float64_survives_it(job):
    ran = job.run("""
        X[8 * 7 + 4, 0] = -3e38
        model = mlp(1)
        train(model, lambda step, x, y: F.mse_loss(model(x)[:, 0], y.float()))  # guilty
    """)
    assert_blames(ran, "data", samples=[4])


def test_every_label_ignored(job):
    ran = job.run("""
        Y[40:48] = -100
        model = mlp()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
    """)
    assert_blames(ran, "data", step=5)


def test_empty_sample_among_labels_selected_by_a_mask(job):
    ran = job.run("""
        model = mlp()
        def loss_of(step, x, y):
            lengths = torch.full((8, 1), 4)
            lengths[1] = 0 if step == 4 else 2
            kept = x[:, 0] > -1
            kept[0], kept[1] = False, True
            return F.cross_entropy((model(x) / lengths)[kept], y[kept])  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "data", "div", samples=[1])


def test_a_number_divided_by_a_tensor_is_guarded(job):
    ran = job.run("""
        model = mlp()
        train(model, lambda step, x, y: (2 / model(x).relu()).log().mean())  # guilty
    """)
    assert_blames(ran, "math", "reciprocal")
    assert "(2 / model(x).relu().clamp(min=1e-8)).log()" in ran.working_fixes[0]


def test_a_guard_that_cannot_reach_its_op_is_not_called_tried(job):
    ran = job.run("""
        model = mlp(8)
        train(model, lambda step, x, y: F.poisson_nll_loss(model(x), x.abs(), log_input=False))  # guilty
    """)
    assert_blames(ran, "math", "log", fix=False)
    assert [fix["tried"] for fix in ran.finding["fixes"]] == [False]


def test_logdet_of_a_negative_determinant(job):
    ran = job.run("""
        model = nn.Linear(8, 8)
        model.weight.data = torch.diag(torch.tensor([0.025] + [1.0] * 7))
        train(model, lambda step, x, y: model.weight[0, 0] * 1e3 + torch.logdet(model.weight))  # guilty
    """)
    assert_blames(ran, "math", "logdet", fix=False, step=3)
    assert "determinant is negative" in ran.finding["summary"] and "slogdet" in ran.stderr


def test_impossible_ctc_target(job):
    ran = job.run("""
        model = mlp(24)
        def loss_of(step, x, y):
            log_probs = model(x).view(8, 6, 4).transpose(0, 1).log_softmax(-1)
            lengths = torch.full((8,), 2)
            lengths[5] = 5 if step == 3 else 2
            return F.ctc_loss(log_probs, torch.ones(8, 5, dtype=torch.long), torch.full((8,), 6), lengths)  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "data", "ctc_loss", samples=[5])


def test_float16_overflow_names_the_layer_and_widens_only_it(job):
    ran = job.run("""
        model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3))
        model[0].weight.data *= 300
        model[2].weight.data *= 900
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(X), Y)  # guilty
        scaler.scale(loss).backward()
    """)
    assert_blames(ran, "precision", "addmm", module="2", confidence="proven")
    assert ran.outcomes["float32"] == "finite"
    assert any("bfloat16" in fix for fix in ran.working_fixes)


def test_epsilon_that_underflows_in_half_weights(job):
    ran = job.run("""
        model = mlp().half()
        def loss_of(step, x, y):
            out = model(x.half()) * (1e-4 if step == 2 else 1)
            return (out * torch.rsqrt(out.square().mean(1, keepdim=True) + 1e-12)).float()[:, 0].mean()  # guilty
        train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    """)
    assert_blames(ran, "precision", "rsqrt", step=2)


def test_hand_written_softmax(job):
    ran = job.run("""
        model = mlp()
        def loss_of(step, x, y):
            weights = torch.exp(model(x) + (100 if step == 7 else 0))  # guilty
            return -(weights[range(8), y] / weights.sum(1)).log().mean()
        train(model, loss_of)
    """)
    assert_blames(ran, "precision", "exp", step=7)


def test_adam_on_half_weights_leaves_a_finite_checkpoint(job):
    ran = job.run("""
        model = mlp().half()
        optimizer = torch.optim.Adam(model.parameters())
        F.cross_entropy(model(X.half()), Y).backward()
        try:
            optimizer.step()  # guilty
        finally:
            torch.save(model.state_dict(), "model.pt")
            print(all(each.isfinite().all() for each in torch.load("model.pt").values()))
    """)
    assert_blames(ran, "precision", "addcdiv", phase="update", weights_hit=True)
    assert "eps=0.0001" in ran.working_fixes[0]
    assert ran.stdout == "True\n"


def test_divergence_blames_the_update_and_tries_a_lower_rate(job):
    ran = job.run("""
        model = mlp(1)
        optimizer = torch.optim.SGD(model.parameters(), 1.5)
        for step in range(100):
            loss = F.mse_loss(model(X), 5 * X[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()  # guilty
    """)
    assert_blames(ran, "divergence")
    assert "mse_loss" in ran.finding["surfaced"]["source"]


def test_divergence_of_plain_tensors_updated_by_hand(job):
    ran = job.run("""
        w = torch.zeros(8, requires_grad=True)
        for step in range(300):
            loss = ((X @ w - X[:, 0]) ** 2).sum()
            loss.backward()
            w.data -= 0.1 * w.grad  # guilty
            w.grad = None
    """)
    assert_blames(ran, "divergence", fix=False)


def test_hand_written_update_without_epsilon_is_caught_at_the_save(job):
    ran = job.run("""
        X[:, 3] = 0
        model = mlp()
        F.cross_entropy(model(X), Y).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.01 * (p.grad / (p.grad**2).sqrt())  # guilty
        torch.save(model.state_dict(), "model.pt")
    """)
    assert_blames(ran, "math", "div", phase="update")
    assert not (job.folder / "model.pt").exists()


def test_gradient_spoiled_between_backward_and_the_update(job):
    ran = job.run("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            optimizer.zero_grad()
            (F.cross_entropy(model(X), Y) * (step != 3)).backward()
            for p in model.parameters():
                p.grad /= p.grad.norm()  # guilty
            optimizer.step()
    """)
    assert_blames(ran, "math", "div", phase="update", step=3, weights_hit=True)


def test_checkpoint_with_a_bad_weight(job):
    ran = job.run("""
        saved = mlp().state_dict()
        saved["2.weight"][1, 1] = math.nan
        torch.save(saved, "old.pt")
        model = mlp()
        model.load_state_dict(torch.load("old.pt"))  # guilty
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert_blames(ran, "state", phase="init", tensor="2.weight", confidence="proven")


UNINITIALISED_WEIGHT = """
    model = mlp()
    model[0].weight = nn.Parameter(torch.empty(16, 8))  # guilty
    leftovers = model[0].weight.detach().numpy()  # PyTorch sees no write
    leftovers[:] = 1e-41
    leftovers[3, 2] = {garbage}
    train(model, lambda step, x, y: {loss}, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
"""


@pytest.mark.parametrize(("garbage", "step", "confidence"), [(3e30, 0, "likely"), (-2e15, 1, "possible")])
def test_uninitialised_weight_that_happens_to_be_finite(job, garbage, step, confidence):
    ran = job.run(UNINITIALISED_WEIGHT.format(garbage=garbage, loss="model(x).square().mean()"))
    fields = {"step": step, "confidence": confidence, "tensor": "0.weight", "phase": "init", "weights_hit": False}
    assert_blames(ran, "state", "empty", fix=not step, **fields)
    assert "0.weight ordinary values" in ran.finding["fixes"][0]["summary"]


def test_a_huge_weight_is_not_blamed_for_another_fault(job):
    source = UNINITIALISED_WEIGHT.format(garbage=3e20, loss="(model(x).tanh() - 2).log().mean()")
    assert (job.run(source).finding["cause"], job.report()["finding"]["op"]) == ("math", "log")


def test_checkpoint_with_bad_optimizer_state(job):
    ran = job.run("""
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        weight = model[0].weight
        optimizer.state[weight] = {"step": torch.tensor(9.0), "exp_avg": weight.detach() * math.nan,
                                   "exp_avg_sq": torch.ones_like(weight)}
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()  # guilty
    """)
    assert_blames(ran, "state")
    assert "optimizer state" in ran.finding["summary"]


def test_uninitialised_scratch_memory(job):
    ran = job.run("""
        torch.use_deterministic_algorithms(True)
        class Padded(nn.Linear):
            def forward(self, x):
                padded = torch.empty(len(x), 10)  # guilty
                padded[:, :8] = x
                return super().forward(padded)
        model = Padded(10, 3)
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert_blames(ran, "state", "empty")


def test_spoiled_buffer_is_traced_to_its_step_once_evaluation_reads_it(job):
    ran = job.run("""
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("spread", torch.ones(8))
            def forward(self, x):
                if self.training:
                    self.spread.lerp_(x.std(0), 0.1)  # guilty
                return x if self.training else x / self.spread
        model = nn.Sequential(Scale(), mlp())
        train(model, lambda step, x, y: F.cross_entropy(model(x[: 1 if step == 4 else 8]), y[: 1 if step == 4 else 8]))
        with torch.no_grad():
            model.eval()(X)
    """)
    assert_blames(ran, "state", "std", spoiled_at_step=4)


def test_running_statistics_spoiled_outside_training(job):
    ran = job.run("""
        model = nn.Sequential(nn.BatchNorm1d(8), mlp())
        def loss_of(step, x, y):
            if step == 3:
                with torch.no_grad():
                    model(x * math.nan)
            return F.cross_entropy(model(x), y)  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "state", step=3)
    assert ran.finding["tensor"].startswith("0.running_")


def test_frozen_teacher_is_traced_and_not_taken_for_data(job):
    ran = job.run("""
        model, teacher = mlp(), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).half()
        teacher[0].weight.data *= 1000
        teacher[1].weight.data *= 1000
        def loss_of(step, x, y):
            with torch.no_grad():
                target = teacher(x.half()).float().softmax(1)  # guilty
            return F.cross_entropy(model(x), target)
        train(model, loss_of)
    """)
    assert_blames(ran, "precision", module="teacher.1")


def test_entropy_of_a_masked_policy_is_math_though_few_rows_are_masked(job):
    ran = job.run("""
        model = mlp()
        def loss_of(step, x, y):
            log_p = model(x).masked_fill(x[:, :3] > 1.8, -math.inf).log_softmax(1)
            return (log_p.exp() * log_p).sum()  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "math", "mul")


def test_negative_running_variance(job):
    ran = job.run("""
        model = nn.Sequential(nn.BatchNorm1d(8), mlp()).eval()
        model[0].running_var[2] = -1
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
    """)
    assert_blames(ran, "state")


def test_weights_thrown_far_by_the_first_update_are_divergence(job):
    ran = job.run("""
        model = mlp(1)
        optimizer = torch.optim.Adam(model.parameters(), 5.0)
        for step in range(9):
            optimizer.zero_grad()
            F.poisson_nll_loss(model(X)[:, 0], 20 + Y.float()).backward()
            optimizer.step()  # guilty
    """)
    assert_blames(ran, "divergence", step=1)
