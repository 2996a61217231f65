"""Secrets stay out of everything that whynan writes, and the words of machine learning stay in."""

import json
import os
import stat

import pytest
from harness import TESTS

# In the tables, § marks where a secret stands.
SECRET = "Zq7madeUP41x"
posix = pytest.mark.skipif(os.name == "nt", reason="needs file modes and a shell")


def files_holding(secret, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@posix
def test_run_leaks_nothing_and_keeps_its_data_private(cold_job):
    script = f"""
        model = mlp()
        pick = lambda x, token: x
        def loss_of(step, x, y):
            USER, PASSWORD = "me", "{SECRET}"
            return model(pick(x, token="{SECRET}").log()).mean()
        train(model, loss_of, 2)
    """
    ran = cold_job.write(script).whynan("run", "train.py", "--hf_token", SECRET, "--max_tokens", "512")
    out = cold_job.folder / "whynan-out"
    assert ran.report["command"][-4:] == ["--hf_token", "***", "--max_tokens", "512"]
    assert ran.finding["source"] == 'return model(pick(x, token="***").log()).mean()'
    assert any('token="***"' in fix["code"] for fix in ran.finding["fixes"] if fix["code"])
    assert SECRET not in ran.stderr
    assert (out / "report.html").is_file() and files_holding(SECRET, out) == []
    modes = {stat.S_IMODE(os.stat(ran.finding["capsule"][part]).st_mode) for part in ("path", "script")}
    assert modes == {0o600}


@pytest.mark.parametrize("style", ["markdown", "html", "json", "terminal"])
def test_old_report_is_masked_when_opened(cold_job, style):
    report = json.loads((TESTS / "stored" / "report.json").read_text())
    line = report["finding"]["line"]
    report["command"] += ["--token", SECRET]
    report["finding"]["context"] = [[line - 2, "API_KEY = ("], [line - 1, f'"{SECRET[::-1]}")'], [line, "y = x.log()"]]
    report["finding"]["source"] = f"y = x.log()  # password: {SECRET[::-1]}"
    (cold_job.folder / "old.json").write_text(json.dumps(report))
    shown = cold_job.whynan("report", "old.json", "--format", style).stdout
    assert "x.log()" in shown and SECRET not in shown and SECRET[::-1] not in shown


@posix
@pytest.mark.parametrize("words", [("log", "--out", "whynan-out", "train.log"), ("run", "--", "cat", "train.log")])
def test_quoted_log_line_is_masked(cold_job, words):
    lines = [f"step {step} loss {loss} api_key={SECRET}\n" for step, loss in enumerate(["2.0", "1.9", *["nan"] * 9])]
    (cold_job.folder / "train.log").write_text("".join(lines))
    ran = cold_job.whynan(*words)
    assert (ran.report.get("log") or ran.report)["line"]["text"] == "step 2 loss nan api_key=***"
    assert SECRET not in (ran.stdout if words[0] == "log" else ran.stderr)
    assert files_holding(SECRET, cold_job.folder / "whynan-out") == []
