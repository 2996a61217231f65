import sys
import textwrap

import nbformat
import pytest
from harness import ENVIRONMENT, PRELUDE, environment_python
from nbclient import NotebookClient

SET_UP = """
import gc, weakref
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
def hooks():
    return [nn.Module.__call__, torch.autograd._engine_run_backward, torch.optim.Adam.step, torch.compile, torch.save,
            vars(torch.autograd.Function)["apply"], optimizer.step.__wrapped__, torch._C._len_torch_function_stack(),
            sys.excepthook, list(sys.meta_path)]
def tensors():
    gc.collect()
    return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
train(model, lambda step, x, y: F.cross_entropy(model(x), y), 2, optimizer)
"""
CELLS = {
    "set up": PRELUDE + SET_UP + "%load_ext whynan",
    "count": "hooks_before, tensors_before = hooks(), tensors()",
    "healthy": "%%whynan\ntrain(model, lambda step, x, y: F.cross_entropy(model(x), y), 5, optimizer)\n6 * 7",
    "failing": """%%whynan --budget 20
def loss_of(step, x, y):
    return (model(x) * (step != 3)).square().sum().sqrt()  # <b>guilty</b>
train(model, loss_of, 9, optimizer)
""",
    "caught": """
import whynan
try:
    with whynan.watch():
        train(model, loss_of, 9, optimizer)
except whynan.NonFiniteError as error:
    found = error.finding
print(found["cause"], found["step"], found["weights_hit"], all(p.isfinite().all() for p in model.parameters()))
""",
    "own error": "with whynan.watch():\n    1 / 0",
    "tidy": "sys.last_value = sys.last_traceback = None\nprint(hooks() == hooks_before, tensors() - tensors_before)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()])
    folder = str(tmp_path_factory.mktemp("notebook"))
    NotebookClient(notebook, allow_errors=True, timeout=200).execute(cwd=folder, env=ENVIRONMENT)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def printed(outputs):
    return "".join(each.get("text", "") for each in outputs)


def test_a_healthy_cell_keeps_its_result(outputs):
    assert "no harmful NaN or Inf in 5 steps" in printed(outputs["healthy"])
    assert outputs["healthy"][-1]["data"]["text/plain"] == "42"


def test_the_report_shows_inline_with_the_cells_source(outputs):
    (page,) = [each["data"]["text/html"] for each in outputs["failing"] if "data" in each]
    assert "cause: math" in page and "sqrt()  # &lt;b&gt;guilty" in page and "<svg" in page
    assert outputs["failing"][-1]["ename"] == "NonFiniteError"


def test_the_exception_carries_the_finding_and_the_weights_are_spared(outputs):
    assert printed(outputs["caught"]).endswith("math 3 False True\n")


def test_other_errors_pass(outputs):
    assert outputs["own error"][-1]["ename"] == "ZeroDivisionError"


def test_nothing_is_left_behind(outputs):
    assert printed(outputs["tidy"]) == "True 0\n"


def test_in_a_program_that_imports_its_framework_inside_the_block(cold_job):
    body = PRELUDE + "model = nn.Linear(8, 3)\ntrain(model, lambda step, x, y: model(x).log().mean())\n"
    cold_job.write("import whynan\nwith whynan.watch():\n" + textwrap.indent(body, "    "), prelude="")
    ran = cold_job.execute(sys.executable, "train.py")
    assert (ran.status, ran.finding["op"]) == (1, "log")
    assert "NonFiniteError: math at step 0" in ran.stderr


@pytest.mark.slow
def test_tensorflow_function_that_an_earlier_cell_traced(cold_job):
    source = """
        import sys, tensorflow as tf
        weight = tf.Variable([1.0, 2.0])
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.math.log(weight * x))  # guilty
            weight.assign_sub(0.01 * tape.gradient(loss, weight))
            return loss
        step(tf.ones(2))
        sys.path += sys.argv[1:]  # whynan and its libraries, from the other environment
        import whynan
        before = tf.GradientTape.gradient
        try:
            with whynan.watch():
                step(tf.ones(2)), step(-tf.ones(2))
        except whynan.NonFiniteError as error:
            print(error.finding["source"], error.finding["step"], tf.GradientTape.gradient is before)
    """
    ran = cold_job.write(source, prelude="").execute(environment_python("tf"), "train.py", *filter(None, sys.path))
    assert ran.stdout.endswith("# guilty 1 True\n"), ran.stderr
