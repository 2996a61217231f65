"""What a replay can repeat of a step, and the verdict where it cannot."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")


def test_hidden_state_that_a_replay_cannot_restore_is_unknown(job):
    ran = job.run(SCRIPTS / "hidden_state_replay_cannot_restore.py")
    assert (ran.status, ran.finding["cause"], ran.outcomes["replay"]) == (86, "unknown", "finite")


def test_recurrent_model_can_be_widened(job):
    ran = job.run(SCRIPTS / "recurrent_model_can_be_widened.py")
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
    source = SCRIPTS / "whole_numbers_drawn_at_random.py"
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
    source = SCRIPTS / "small_calls_outside_graph_are.py"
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
    assert_blames(job.run(TARGET.format(work=work, in_graph=False)), "math", "log", fix=False, step=3)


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
    source = SCRIPTS / "bad_batch_beside_models_output.py"
    assert_blames(job.run(source), "data", step=3, samples=[5], fix=False)


def test_a_small_input_overwritten_since_is_not_replayed_with_its_new_values(job):
    source = SCRIPTS / "small_input_overwritten_since.py"
    finding = job.run(source).finding
    assert (finding["cause"], finding["phase"], finding["samples"]) == ("data", "input", [2])


def test_a_long_list_of_annotations_is_passed_by_and_one_of_tensors_is_not(job):
    source = SCRIPTS / "long_list_annotations_passed.py"
    assert_blames(job.run(source), "math", "sqrt", step=3)


def test_a_step_that_cannot_be_traced_is_not_called_a_race(job):
    source = SCRIPTS / "step_cannot_be_traced.py"
    ran = job.run(source)
    assert (ran.outcomes["trace"], ran.outcomes["replay"]) == ("not_run", "nonfinite"), ran.stderr
    assert ran.finding["summary"].endswith("could not be followed op by op.")
