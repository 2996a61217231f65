"""What a replay can repeat of a step, and the verdict where it cannot."""

import pytest
from harness import assert_blames


def test_hidden_state_that_a_replay_cannot_restore_is_unknown(job):
    ran = job.run("""
        calls = 0
        class Moody(nn.Linear):
            def forward(self, x):
                global calls
                calls += 1
                return super().forward(x) / (calls != 5)
        model = Moody(8, 3)
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert (ran.status, ran.finding["cause"], ran.outcomes["replay"]) == (86, "unknown", "finite")


def test_recurrent_model_can_be_widened(job):
    ran = job.run("""
        model = nn.LSTM(8, 3)
        train(model, lambda step, x, y: model(x)[0].relu().log().mean())  # guilty
    """)
    assert_blames(ran, "math", "log", confidence="proven")


@pytest.mark.parametrize("draw", ["random.random()", "numpy.random.rand()"])
def test_a_models_own_draws_are_repeated(job, draw):
    source = f"""
        import numpy
        class Noisy(nn.Linear):
            def forward(self, x, unlucky):
                drawn = {draw}
                if unlucky is None:
                    return drawn
                return (super().forward(x) * (drawn - unlucky)).square().sum().sqrt()  # guilty
        model = Noisy(8, 3)
        def loss_of(step, x, y):
            if step == 2:
                numpy.random.set_bit_generator(numpy.random.MT19937(1))
            states = random.getstate(), numpy.random.get_state()
            upcoming = model(x, None)
            random.setstate(states[0]), numpy.random.set_state(states[1])
            return model(x, upcoming if step == 5 else 2.0)
        train(model, loss_of)
    """
    assert_blames(job.run(source), "math", "sqrt", step=5)


def test_whole_numbers_drawn_at_random_are_replayed_as_drawn(job):
    source = """
        model = mlp(1)
        def loss_of(step, x, y):
            counts = torch.randint(1, 5, (8,))[torch.randperm(8)] - 5 * (step == 4) * (torch.arange(8) == 2)
            return (model(x)[:, 0] - counts.log()).square().mean()  # guilty
        train(model, loss_of)
    """
    assert_blames(job.run(source), "math", "log", step=4, samples=[2])


@pytest.mark.parametrize(
    "draw", ["random.random()", "random.gauss(0, 1)", "numpy.random.rand()", "numpy.random.randn()"]
)
@pytest.mark.parametrize("bad_step", [3, 4])
def test_a_replay_draws_what_the_step_drew(job, draw, bad_step):
    source = f"""
    import numpy
    drawn = []
    class Noisy(nn.Linear):
        def forward(self, x):
            drawn.append({draw})
            is_bad_draw = drawn[{bad_step}:{bad_step} + 1] == drawn[-1:]
            return (super().forward(x).square() - 1e3 * is_bad_draw).sqrt()  # guilty
    model = Noisy(8, 3)
    train(model, lambda step, x, y: model(x).mean())
    """
    ran = job.run(source)
    assert (ran.finding["step"], ran.outcomes["replay"]) == (bad_step, "nonfinite")


def test_small_calls_outside_the_graph_are_traced_though_recorded_in_short(job):
    source = """
        model, weights = mlp(), torch.ones(200, 4)
        weights[77] = 0
        def loss_of(step, x, y):
            shares = [weights[row] / weights[row].sum() for row in range(step * 8, step * 8 + 8)]  # guilty
            return F.cross_entropy(model(x * torch.stack(shares)[:, :1]), y)
        train(model, loss_of)
    """
    assert_blames(job.run(source), "data", "div", step=9, samples=[5])


TARGET = """
    class Teacher(nn.Linear):
        def forward(self, x):
            return (super().forward(x).abs() + self.shift).log()  # guilty
    teacher, model = Teacher(8, 3), mlp()
    def loss_of(step, x, y):
        teacher.shift = 1.0 if step != 3 else -99.0
        with torch.set_grad_enabled({in_graph}):
            target = teacher(x) * 2
            {work}
        return (model(x) - target).square().mean()
    train(model, loss_of, 5)
"""


@pytest.mark.parametrize("work", ["target = target.data", "target = target.T.T"])
def test_a_models_output_is_followed_through_attributes(job, work):
    assert_blames(job.run(TARGET.format(work=work, in_graph=False)), "math", "log", step=3)


@pytest.mark.parametrize(
    ("work", "in_graph"),
    [
        ("target = torch.normal(target, 1.0) * 2", False),
        ("target = F.dropout(target)", False),
        ("target[:, 0].mul_(2)", False),
        ("made, target = target, torch.zeros(8, 3); target[2][:] = made[2]", False),
        ("target = target.data", True),  # which frees the graph behind it
    ],
)
def test_a_models_output_that_cannot_be_followed_is_not_called_data(job, work, in_graph):
    finding = job.run(TARGET.format(work=work, in_graph=in_graph)).finding
    assert (finding["cause"], finding["step"]) == ("unknown", 3)


def test_a_bad_batch_beside_a_models_output_is_still_data(job):
    source = """
        teacher, model = mlp(), mlp()
        def loss_of(step, x, y):
            x = torch.from_numpy(x.numpy().copy())
            x.numpy()[5, 0] = math.nan if step == 3 else 0
            out = model(x)  # guilty
            with torch.no_grad():
                target = F.dropout(teacher(x))
            return (out - target).square().mean()
        train(model, loss_of, 5)
    """
    assert_blames(job.run(source), "data", step=3, samples=[5], fix=False)


def test_a_small_input_overwritten_since_is_not_replayed_with_its_new_values(job):
    source = """
        model, scale = mlp(), torch.ones(8, 1)
        def loss_of(step, x, y):
            scale.data[2] = math.inf if step == 4 else 1
            scaled = x * scale
            scale.fill_(1)
            return F.cross_entropy(model(scaled), y)
        train(model, loss_of)
    """
    finding = job.run(source).finding
    assert (finding["cause"], finding["phase"], finding["samples"]) == ("data", "input", [2])


def test_a_long_list_of_annotations_is_passed_by_and_one_of_tensors_is_not(job):
    source = """
        class Tagged(nn.Linear):
            def forward(self, rows, notes):
                return super().forward(torch.stack([row["x"] for row in rows])).sum(1).square().sqrt()  # guilty
        model, body, entered = Tagged(8, 3, bias=False), nn.Linear(8, 8, bias=False), []
        notes = [{"boxes": [[1, 2, 3, 4]] * 10} for _ in range(5000)]
        def loss_of(step, x, y):
            rows = [{"x": row} for row in body(X[:70] * (step != 3))]
            sys.setprofile(lambda frame, event, _: entered.append(event) if event == "call" else None)
            loss = model(rows, notes).mean()
            sys.setprofile(None)
            assert len(entered) < 5000 * (step + 1)
            return loss
        train(nn.ModuleList([model, body]), loss_of)
    """
    assert_blames(job.run(source), "math", "sqrt", step=3)


def test_a_step_that_cannot_be_traced_is_not_called_a_race(job):
    source = """
        class Net(nn.Linear):
            def forward(self, x):
                assert not torch._C._len_torch_dispatch_stack()
                return super().forward(x).sqrt()
        model = Net(8, 3)
        train(model, lambda step, x, y: model(x).mean())
    """
    ran = job.run(source)
    assert (ran.outcomes["trace"], ran.outcomes["replay"]) == ("not_run", "nonfinite"), ran.stderr
    assert ran.finding["summary"].endswith("could not be followed op by op.")
