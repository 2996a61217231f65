"""Edits of real source, down to the diff that git applies."""

import ast
import linecache
import subprocess

import pytest

from whynan.probe.core.base.locations import Site
from whynan.probe.core.patches import calls, settings, stable_forms, syntax
from whynan.report.patch import patch_of

MODULES = {"F": "torch.nn.functional", "torch": "torch"}
STABLE = {name: f"F.{name}" for name in ("softplus", "log_sigmoid", "log_softmax", "logsumexp")}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, line=None, name="train.py"):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(content)
        linecache.clearcache()
        return Site(str(tmp_path / name), line or len(content.splitlines()), "<module>")

    return write


def after(edits):
    text = syntax.edited(linecache.getlines(edits[0].file), edits).rstrip("\n") if edits else None
    assert text is None or ast.parse(text)
    return text


@pytest.mark.parametrize(
    ("before", "call", "operand", "expected"),
    [
        ("import torch\ny = torch.log(1 - p)", "log", 0, "import torch\ny = torch.log((1 - p).f())"),
        ("y = (a + b).sqrt()", "sqrt", 0, "y = (a + b).f().sqrt()"),
        ("é = a / (a + b)", "div", 1, "é = a / (a + b).f()"),
        ("y /= n", "div", 1, "y /= n.f()"),
        ("y = 1 / n ** 2", "rdiv", 0, "y = 1 / (n ** 2).f()"),
        ("g = lambda x: (x  # why\n    + 1).sqrt()", "sqrt", 0, "g = lambda x: (x  # why\n    + 1).f().sqrt()"),
        ("y **= 0.5", "pow", 0, None),
        ("y = layer(x)", "log", 0, None),
    ],
)
def test_a_method_goes_around_the_operand(source, before, call, operand, expected):
    assert after(calls.wrap_operand(source(before), [call], operand, "{0}.f()", {})) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (
            "import torch.nn.functional as fn\ny = a / (b + c)",
            "import torch.nn.functional as fn\ny = a / fn.f(b + c, 1)",
        ),
        ("from torch import nn\ny = a / b", "from torch import nn\ny = a / nn.functional.f(b, 1)"),
        ("import os\ny = a / -b", "import os\nimport torch\ny = a / torch.nn.functional.f(-b, 1)"),
    ],
)
def test_a_function_is_spelled_in_the_files_own_names(source, before, expected):
    assert after(calls.wrap_operand(source(before), ["div"], 1, "F.f({0}, 1)", MODULES)) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("o = Adam(w)", "o = Adam(w, eps=1)"),
        ("o = Adam(w, eps=0,)", "o = Adam(w, eps=1,)"),
        ("o = Adam(\n    w,  # all\n)", "o = Adam(\n    w, eps=1,  # all\n)"),
        ("o = Adam(w, **options)", None),
    ],
)
def test_a_keyword_is_set(source, before, expected):
    assert after(calls.set_keyword(source(before, 1), ["Adam"], "eps", "1")) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("y = torch.log(torch.exp(-x) + 1)", "y = F.softplus(-x)"),
        ("y = x.exp().log1p()", "y = F.softplus(x)"),
        ("y = (1 - (a + b).sigmoid()).log()", "y = F.log_sigmoid(-(a + b))"),
        ("y = x.exp().sum(1, keepdim=True).log()", "y = F.logsumexp(x, 1, keepdim=True)"),
        ("p = F.softmax(x, dim=1)\ny = p.log()", "p = F.softmax(x, dim=1)\ny = F.log_softmax(x, dim=1)"),
        ("p = x.sigmoid()\nx = 0\ny = p.log()", None),
        ("y = torch.log(torch.exp(x) + 2)", None),
    ],
)
def test_a_formula_gets_its_stable_form(source, before, expected):
    head = "import torch\nimport torch.nn.functional as F\n"
    found = stable_forms.rewrite(source(head + before), STABLE, MODULES)
    assert (found and after(found[2])) == (expected and head + expected)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("STEPS, PEAK_LR = 4, 0.5", "STEPS, PEAK_LR = 4, 0.05"),
        ("o = SGD(w, 0.5, momentum=0.5)", "o = SGD(w, 0.05, momentum=0.5)"),
        ("c = {'learning_rate': 0.5, 'dropout': 0.5}", "c = {'learning_rate': 0.05, 'dropout': 0.5}"),
        ("p.add_argument('--lr', default=0.5)", "p.add_argument('--lr', default=0.05)"),
        ("p.add_argument('--lr', default=0.1)", None),
    ],
)
def test_only_the_rate_that_training_took_is_lowered(source, before, expected):
    assert after(settings.lower_rate([syntax.script_at(source(before).file)], 0.5, 10)) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("m = net.half().to(torch.float16)", "m = net.bfloat16().to(torch.bfloat16)"),
        ("a = TrainingArguments(out, fp16=True)", "a = TrainingArguments(out, bf16=True)"),
        ("t = Trainer(precision='16-mixed')", "t = Trainer(precision='bf16-mixed')"),
        ("c = torch.autocast('cuda')", "c = torch.autocast('cuda', dtype=torch.bfloat16)"),
        ("d = {'float16': torch.float16}", None),
    ],
)
def test_float16_is_swapped_in_each_librarys_words(source, before, expected):
    script = syntax.script_at(source(f"import torch\n{before}").file)
    assert after(settings.to_bfloat16([script])) == (expected and f"import torch\n{expected}")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"import os\r\nx = 1\r\ny = x.sqrt()\r\n", "train.py"),
        (b"\xef\xbb\xbfimport os\n\xc3\xa9 = x.sqrt()", "my train.py"),
        (b"# coding: latin-1\nimport os\n\x0c\n\xe9 = x.sqrt()\n", "train.py"),
    ],
    ids=["crlf", "bom and no last newline", "latin-1"],
)
def test_git_applies_the_patch_to_a_file_as_it_was_saved(source, tmp_path, content, name):
    edits = calls.wrap_operand(source(content, name=name), ["sqrt"], 0, "torch.f({0})", MODULES)
    stored = [edit._asdict() for edit in edits]
    subprocess.run(["git", "apply"], input=patch_of(stored), check=True)
    newline = b"\r\n" if b"\r" in content else b"\n"
    expected = content.replace(b"x.sqrt", b"torch.f(x).sqrt").replace(b"os", b"os" + newline + b"import torch")
    assert (tmp_path / name).read_bytes() == expected
    assert patch_of(stored) is None, "the file has changed"
