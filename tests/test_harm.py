"""Which NaN is harmful, and which is none of whynan's business."""

import pytest
from harness import assert_blames, assert_untouched

HARMLESS = {
    "masks in buffers, weights and logits": """
        class Masked(nn.Linear):
            def __init__(self):
                super().__init__(8, 4)
                self.register_buffer("best", torch.tensor(math.inf))
                self.forbidden = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))
            def forward(self, x):
                return super().forward(x) + self.forbidden
        model = Masked()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """,
    "a nested buffer": """
        model = mlp()
        model.register_buffer("ragged", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """,
    "masked labels and a metric of nothing": """
        model = mlp(1)
        def loss_of(step, x, y):
            target, out = torch.where(y == 0, math.nan, x[:, 0]), model(x)[:, 0]
            print(out[y > 9].mean().item())
            return F.mse_loss(out[~target.isnan()], target[~target.isnan()])
        train(model, loss_of)
        print(model(X)[Y > 9].mean().item())
    """,
    "a scaler's skips, with state that a replay would disturb": """
        class Noisy(nn.Module):
            def __init__(self):
                super().__init__()
                self.net, self.norm, self.average = mlp(), nn.BatchNorm1d(3), mlp().requires_grad_(False)
                self.generator, self.seen = torch.Generator().manual_seed(1), []
            def forward(self, x):
                print("forward")
                self.seen.append(random.random())
                self.average[0].weight.data.lerp_(self.net[0].weight.data, 0.1)
                self.average[2].weight.data = 0.9 * self.average[2].weight.data
                return self.norm(self.net(x + torch.randn(8, generator=self.generator)))
        model, scaler = Noisy(), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
        optimizer = torch.optim.AdamW(model.net.parameters(), fused=True)
        for step in range(30):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(X), Y)
            model.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(model.seen, [float(t.sum()) for t in model.state_dict().values()], torch.rand(1), scaler.get_scale())
    """,
    "a loss scale managed by hand": """
        model, scale = mlp(), 2.0**40
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(40):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(X), Y)
            optimizer.zero_grad()
            (loss * scale).backward()
            if all(p.grad.div_(scale).isfinite().all() for p in model.parameters()):
                optimizer.step()
            else:
                scale /= 2
            print(loss.item())
    """,
    "gradients that the script cleans": """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(40):
            optimizer.zero_grad()
            model(X).relu().sqrt().mul(0.1).sum(1).sqrt().mean().backward()
            model(X).mul(0).sqrt().mean().backward()
            for p in model.parameters():
                p.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
        print(model(X).sum().item())
    """,
    "an input whose own gradient is NaN": """
        model = mlp()
        def loss_of(step, x, y):
            x = torch.zeros_like(x).requires_grad_()
            return F.cross_entropy(model(x.square().sqrt()), y)
        train(model, loss_of)
    """,
    "views of weights written without gradients": """
        model = nn.ModuleList([nn.Embedding(3, 8, padding_idx=0), mlp()])
        with torch.no_grad():
            model[1][0].bias[4:8].fill_(1)
        train(model, lambda step, x, y: F.cross_entropy(model[1](model[0](y) + x), y))
    """,
    "huge finite gradients": """
        model = nn.Linear(8, 1)
        train(model, lambda step, x, y: model(x * 1e25).mean(), optimizer=torch.optim.SGD(model.parameters(), 1e-30))
    """,
    "sparse, complex and lazy weights": """
        model = nn.ModuleList([nn.Embedding(3, 4, sparse=True), nn.LazyLinear(4), nn.Linear(8, 1, dtype=torch.cfloat)])
        def loss_of(step, x, y):
            return (model[0](y) * model[1](x)).mean() + model[2](x.cfloat()).abs().mean()
        train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    """,
    "the user's modes, scripting, tracing, export and vmap": """
        import copy, io, pickle
        model = mlp()
        with torch.device("meta"):
            print(mlp()(torch.ones(2, 8)).device, torch.ones(1).device)
        torch.set_default_device("cpu")
        train(model, lambda step, x, y: torch.vmap(model)(x).square().mean(), 3)
        torch.set_default_device(None)
        scripted = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), model))
        train(scripted, lambda step, x, y: F.cross_entropy(scripted(x), y), 3)
        print(torch.jit.trace(model, X).graph.__str__().count("aten::"), torch.export.export(model, (X,)).graph)
        print(torch.fx.symbolic_trace(model).code, len(pickle.dumps(copy.deepcopy(model)[0].bias.tolist())))
        print(torch.func.grad(lambda x: model(x).sum())(X[0]))
        with torch.inference_mode():
            frozen = model(X).mul_(2)
        train(model, lambda step, x, y: (model(x) - frozen[:8].clone()).square().mean(), 2)
    """,
    "a subclass of ScriptModule": """
        class Scripted(torch.jit.ScriptModule):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(nn.BatchNorm1d(8), mlp())
            @torch.jit.script_method
            def forward(self, x):
                return self.layers(x)
        model = Scripted()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3)
    """,
    "the Transformer's fast path": """
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        train(model, lambda step, x, y: model(x[None]).square().mean(), 2)
        padding = torch.arange(4) >= torch.tensor([[2], [4]])
        with torch.no_grad():
            print(model.eval().forward(X[:8].view(2, 4, 8), src_key_padding_mask=padding))
            print(torch.jit.script(model)(X[:8].view(2, 4, 8)).sum())
    """,
}


@pytest.mark.parametrize("what", HARMLESS)
def test_no_alarm_and_no_change(job, what):
    assert_untouched(job, HARMLESS[what])


@pytest.mark.parametrize("line", ["X[:1].std(0)", "F.mse_loss(X, X[0])", "F.softmax(X)"])
def test_warning_names_the_users_line(job, line):
    ran = job.run(f"    for _ in range(3): {line}\n    {line}")
    unwatched = job.unwatched().stderr
    assert ran.stderr.startswith(unwatched)
    assert ran.stderr.count("train.py:") == unwatched.count("train.py:") > 0


@pytest.mark.parametrize(
    "line", ["F.cross_entropy(X, X[0])", "with torch.device('cpu'): F.cross_entropy(X, X[0])", "X.sum().backward()"]
)
def test_traceback_shows_no_probe(cold_job, line):
    ran = cold_job.run(f"    {line}")
    assert "Traceback" in ran.stderr
    assert ran.stderr.startswith(cold_job.unwatched().stderr)


def test_subclasses_and_the_users_modes_see_the_same_calls(job):
    source = """
        seen = []
        class Noting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.append(func.__name__)
                return func(*args, **kwargs or {})
        class Marked(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                seen.append(func in (F.softmin, torch.Tensor.__len__, torch.Tensor.backward))
                return super().__torch_function__(func, types, args, kwargs)
        model = mlp()
        marked = model(X).sum(1).as_subclass(Marked)
        print(type(F.softmin(marked, 0)).__name__, len(marked), seen.count(True))
        marked.sum().backward()
        print(seen.count(True))
        loss = model(X)
        with Noting():
            F.softmin(loss, 0).sum().backward()
        print([name for name in seen if isinstance(name, str)])
    """
    assert_untouched(job, source)


def test_compiler_sees_no_extra_graph_or_break(job):
    source = """
        from torch._dynamo.utils import counters
        class Broken(nn.Sequential):
            def forward(self, x):
                x = self[0](x)
                torch._dynamo.graph_break()
                return self[1](x)
        model = Broken(mlp(8), mlp())
        compiled, loss = torch.compile(model, backend="eager"), torch.compile(F.cross_entropy, backend="eager")
        train(model, lambda step, x, y: loss(compiled(x), y))
        print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
    """
    assert_untouched(job, source, steps=12)


DEATHS = {
    "assert": "loss = out.mean(); assert not loss.isnan()",
    "exit": "loss = out.mean(); math.isfinite(loss.item()) or sys.exit(1)",
    "argument check": "loss = -torch.distributions.Categorical(logits=out).log_prob(y).mean()",
    "kernel check": "loss = F.binary_cross_entropy(out.sigmoid(), torch.ones(8, 3))",
    "assert on boxes": "assert (out + 1 >= out).all(); loss = out.mean()",
    "anomaly mode": "torch.autograd.set_detect_anomaly(True); loss = out.nan_to_num().mean()",
}


@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize("death", DEATHS)
def test_nan_is_explained_when_the_script_dies_of_it_first(job, death, bad_step):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            out = torch.log(model(x).sigmoid() - int(step == {bad_step}))  # guilty
            out = out * out
            {DEATHS[death]}
            return loss
        train(model, loss_of)
    """)
    assert_blames(ran, "math", "log", step=bad_step)


def test_death_inside_the_model(job):
    ran = job.run("""
        class Policy(nn.Linear):
            def forward(self, x, floor):
                spread = torch.sqrt(super().forward(x).sigmoid() + floor)  # guilty
                return torch.distributions.Normal(0, spread)
        model = Policy(8, 1)
        train(model, lambda step, x, y: -model(x, -2 if step == 4 else 1).log_prob(x[:, :1]).mean())
    """)
    assert_blames(ran, "math", "sqrt", step=4)


@pytest.mark.parametrize("failure", ["{}['information']", "assert len(labels) == 99", "model(x[:, :2])", "x.view(7)"])
def test_other_exceptions_pass_untouched_even_beside_nan(job, failure):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            labels = x * math.nan
            if step == 2:
                {failure}
            return F.cross_entropy(model(x), y)
        train(model, loss_of)
    """)
    assert (ran.status, ran.report["finding"], ran.report["steps_watched"]) == (1, None, 2)
    assert ran.stderr.startswith(job.unwatched().stderr)


def test_bad_loss_that_the_script_skips_is_still_a_finding(job):
    ran = job.run("""
        X[25, 0] = math.inf
        model = mlp()
        for step in range(8):
            x, y = batch(step)
            loss = F.cross_entropy(model(x), y)  # guilty
            if torch.isfinite(loss):
                loss.backward()
    """)
    assert_blames(ran, "data", step=3, samples=[1], weights_hit=False)


def test_no_stop_reports_once_counts_the_rest_and_changes_nothing(job):
    source = """
        model = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(8), mlp())
        def loss_of(step, x, y):
            return F.cross_entropy(model(x), y) + torch.log(torch.tensor(float(step % 4 != 1)))
        train(model, loss_of)
        print([float(t.sum()) for t in model.state_dict().values()], torch.rand(1))
    """
    ran = job.run(source, "--no-stop")
    assert (ran.status, ran.finding["step"], ran.report["bad_steps"]) == (86, 1, [1, 5, 9])
    assert ran.stdout == job.unwatched().stdout
    assert ran.stderr.count("cause:") == 1
    assert "3 of 12 steps were bad" in ran.own_lines[-1]


def test_bad_gradients_at_the_end_of_a_run_are_mentioned(job):
    source = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            (model(X) * (step != 2)).square().sum().sqrt().backward()
            if not model[0].weight.grad.isfinite().all():
                break
            optimizer.step()
    """
    ran = job.run(source)
    assert (ran.status, ran.report["status"]) == (0, "healthy")
    assert "Gradients were not finite from step 2 on, and no update took them." in " ".join(ran.stderr.split())


@pytest.mark.parametrize(
    "work",
    [
        "with FakeTensorMode(): fake = mlp(); o = torch.optim.Adam(fake.parameters()); gradients(fake, torch.ones(8))",
        "print(make_fx(lambda x: gradients(model, x))(X).code)",
        "print(make_fx(lambda x: x[torch.randperm(x.shape[0])].sin(), tracing_mode='symbolic')(X).code)",
        "print(torch.autograd.grad(model(X[0]), model[0].bias, torch.eye(3), is_grads_batched=True))",
    ],
    ids=["fake", "traced", "symbolic", "a Jacobian"],
)
def test_a_dry_run_is_no_step_and_its_graph_gains_nothing(job, work):
    source = f"""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        model = mlp()
        def gradients(model, x):
            return torch.autograd.grad(model(x).sum(), list(model.parameters()))
        for _ in range(2):
            {work}
            train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3)
    """
    assert_untouched(job, source, steps=6)
