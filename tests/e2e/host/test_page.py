"""The page in a real browser, and the other formats."""

import json
import os
import platform
import re
import shutil
from pathlib import Path

import pytest
from harness import WHYNAN, Job, on_faulty_device
from playwright.sync_api import sync_playwright
from ranks_job import LOOPBACK, bad_sample, forked

from whynan.probe.core.record.history import History, Reading

HOSTILE = "<img src=//127.0.0.1:9/x onerror=alert(1)> `a` $x$ [b](c) @you"
MATH = f"""
    class Distance(nn.Module):
        def forward(self, h):
            return (h[::2] - h[1::2]).square().sum(1).sqrt()  # ``` </pre><script>alert(1)</script>
    model = nn.Sequential(mlp())
    model.add_module({HOSTILE.replace(".", "")!r}, Distance())
    X[44] = X[45]
    train(model, lambda step, x, y: model(x).mean())
"""
DIVERGENCE = """
    model = mlp(1)
    train(model, lambda step, x, y: (model(x * 4) - 1).square().mean(), 200, torch.optim.SGD(model.parameters(), 0.25))
"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def math_job(tmp_path_factory, warm_python):
    job = Job(tmp_path_factory.mktemp("math"), warm_python)
    assert job.run(MATH).status == 86
    return job


def look_at(browser, path):
    """Returns the page's text and the titles of its plots. Screenshots are left beside it."""
    assert path.stat().st_size < 2 << 20
    for name, width, scheme in (("wide", 1100, "light"), ("phone", 375, "dark")):
        page, trouble = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, trouble.append)
        page.goto(path.as_uri())
        page.screenshot(path=path.with_name(f"{name}.png"), full_page=True)
        assert [getattr(each, "url", each) for each in trouble] == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("script, img").count() == 0
        seen = page.inner_text("body"), page.locator("figure:has(svg path) h2").all_inner_texts()
        page.close()
    return seen


def test_math(browser, math_job):
    text, plots = look_at(browser, math_job.folder / "whynan-out/report.html")
    assert text.index("cause: math (proven)") < text.index("</pre><script>") < text.index("clamp(min=1e-8)")
    assert HOSTILE.replace(".", "") in text and "About the cause math" in text
    assert plots[:2] == ["Loss", "Gradient norm"] and "Learning rate" in plots
    assert plots[-2:] == ["Magnitudes, layer by layer", "Where the bad values are"]
    assert max(layer["largest"] for layer in math_job.report()["finding"]["magnitudes"]) < 100
    assert math_job.report()["finding"]["bad_values"]["rows"] == [".", ".", "#", "."]


def test_divergence(browser, job):
    job.run(DIVERGENCE)
    text, plots = look_at(browser, job.folder / "whynan-out/report.html")
    assert "cause: divergence" in text and "Weight norm" in plots


def test_backend_and_its_comparison(browser, job):
    on_faulty_device(job, "if name == 'gelu' and calls > 20: outputs[0][:, 5:9] = math.nan").watched()
    text, _ = look_at(browser, job.folder / "whynan-out/report.html")
    assert "cause: backend" in text and "Stand-in" in text
    job.whynan("compare", "--out", "both", "--", *job.python, "train.py")
    text, plots = look_at(browser, job.folder / "both/report.html")
    assert "The losses separate at step 20" in text and "Loss" in plots
    assert "The losses separate at step 20" in job.whynan("report", "both").stdout


def test_ranks(browser, job):
    job.run(forked(bad_sample()), environment=LOOPBACK)
    text, _ = look_at(browser, job.folder / "whynan-out/report.html")
    assert "Ranks, before their gradients were reduced" in text and text.count("gradient norm") >= 4
    pasted = job.whynan("report", "whynan-out", "--format", "markdown").stdout
    assert "2 on HOST" in pasted and platform.node() not in pasted.split()


def test_log(browser, cold_job):
    lines = [f"step {step} loss {2.0 if step < 30 else 'nan <b>now</b>'}" for step in range(40)]
    (cold_job.folder / "train.log").write_text("\n".join(lines))
    assert cold_job.whynan("log", "train.log", "--out", "out").status == 86
    text, plots = look_at(browser, cold_job.folder / "out/report.html")
    assert "nan <b>now</b>" in text and plots == ["Loss"]


def test_markdown_is_fit_to_paste(math_job):
    from markdown_it import MarkdownIt

    report = math_job.report()
    report["finding"]["file"] = "/home/ada/work/train.py"
    report["finding"]["summary"] += r" In C:\Users\ada\x and " + str(Path.home() / "y")
    (math_job.folder / "moved.json").write_text(json.dumps(report))
    pasted = math_job.whynan("report", "moved.json", "--format", "markdown").stdout
    assert "ada" not in pasted and str(Path.home()) not in pasted and "work/train.py:" in pasted
    assert "torch: 2." in pasted and "float32" in pasted and report["finding"]["operands"][0] not in pasted
    rendered = MarkdownIt().render(pasted)
    assert not any(tag in rendered for tag in ("<img", "<script", "<a "))
    assert "@you" not in re.sub("<code>.*?</code>", "", rendered, flags=re.DOTALL)


def test_a_million_steps_render_quickly(math_job):
    history = History(steps_kept_in_full=100_000)  # the most that `compare` keeps
    for step in range(1_000_000):
        history.add(Reading(step, 1 / (1 + step), 1.0, 2.0, 0.1))
    (math_job.folder / "long.json").write_text(json.dumps({**math_job.report(), "history": history.to_json()}))
    before = os.times()
    page = math_job.execute(*WHYNAN, "report", "long.json", "--format", "html").stdout
    # Processor time, which a busy machine stretches less than the clock's.
    assert os.times().children_user - before.children_user < 5
    assert "1,000,000" in page and len(page) < 2 << 20


def test_a_healthy_run_leaves_no_stale_page(job):
    job.run(DIVERGENCE)
    job.run(DIVERGENCE.replace("0.25", "0.001"))
    assert not (job.folder / "whynan-out/report.html").exists()
    assert len(list(job.folder.glob("whynan-out/runs/*/report.html"))) == 1


@pytest.mark.parametrize(("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(math_job, variables, has_colour):
    environment = {"FORCE_COLOR": "1", "TERM": "xterm", **variables}
    shown = math_job.whynan("report", "whynan-out", environment=environment).stdout
    assert bool(re.search(r"\x1b\[(\d;)?3\dm", shown)) == has_colour
    assert "docs/causes.md#math" in shown
