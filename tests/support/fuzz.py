"""Feed a reader mutations of sound input. It may refuse them, but must not crash or take long.

python tests/support/fuzz.py log|env|dataset|capsule SECONDS [FIRST_SEED]
"""

import contextlib
import hashlib
import io
import json
import random
import re
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # its seeds are the unit tests' inputs
from unit.dataset import test_lint
from unit.logs import test_formats
from unit.stack import test_audit

from whynan.base.errors import UsageError
from whynan.dataset.lint import lint
from whynan.logs.files import diagnose_file
from whynan.probe.core.capsule import archive
from whynan.render import console, dataset_lint, log_diagnosis, markdown, pages, stack
from whynan.stack import audit

STORED = Path(__file__).parents[1] / "stored"
SLOWEST_SECONDS = 5
TOKENS = [
    *rb'nan -inf 1e999 -0 0 -1 , ; " { } : = / .'.split(),
    *(b"9" * 400, b"9" * 5000, b"[" * 2000, b" " * 3000),
    *(b"\x00", b"\xff\xfe", b"\r", b"\t", b"\x1b[", b"loss ", "\u0663\u00b2".encode()),
]
VALUES = [None, -1, 0, 2**70, 1.5, True, "", "x" * 20000, [], {}, [[]], {"memory": 10**6}, {"number": "nan"}, "../x"]


def mutated(content, choose):
    for _ in range(choose.choice([1, 1, 2, 5, 20])):
        at = choose.randrange(len(content) + 1)
        end, move = at + choose.choice([0, 1, 3, 40]), choose.random()
        numbers = list(re.finditer(rb"\d[\d.]*", content[:20000]))
        if move < 0.35 and numbers:
            at, end = choose.choice(numbers).span()
        filler = choose.choice(TOKENS) if move < 0.8 else content[at:end] * choose.choice([0, 2, 300])
        content = content[:at] + filler + content[end:] * (move < 0.98)
    return content


def with_value_replaced(content, choose):
    if not isinstance(content, (dict, list)) or not content or choose.random() < 0.1:
        return choose.choice(VALUES)
    key = choose.choice(list(content) if isinstance(content, dict) else range(len(content)))
    content[key] = with_value_replaced(content[key], choose)
    return content


def log(folder, choose):
    tables = [("step,loss,lr", "{n},{x},0.1"), ("", '{{"step": {n}, "loss": {x}, "grad_norm": {x}}}')]
    header, line = choose.choice([*test_formats.FORMATS.values(), *tables])
    losses, _ = choose.choice(list(test_formats.COURSES.values()))
    text = "\n".join([header, *(line.format(n=n, x=x, j=json.dumps(x)) for n, x in enumerate(losses, 1))])
    (folder / "log").write_bytes(mutated(text.encode(), choose))
    result = diagnose_file(str(folder / "log"))
    json.dumps(result, allow_nan=False)
    markdown.markdown(pages.page_of({"kind": "log", **result}))
    return log_diagnosis.diagnosis(result)


def env(folder, choose):
    text = "\n".join(paste for paste, _ in choose.sample(test_audit.PASTES, choose.randint(1, 3)))
    return stack.audit(audit.report_on_text(mutated(text.encode(), choose).decode(errors="replace")))


def dataset(folder, choose):
    files = {
        "net.cfg": test_lint.CFG,
        "obj.data": "classes = 2\ntrain = train.txt\nnames = obj.names\n",
        "obj.names": "cat\ndog\n",
        "train.txt": "images/a.jpg\n",
        "data.yaml": "train: images\nval: images\nnc: 2\nnames: [cat, dog]\n",
        **dict.fromkeys(("images/a.txt", "labels/a.txt"), test_lint.BOX),
    }
    victim = choose.choice(list(files))
    test_lint.write(folder, {**files, victim: mutated(files[victim].encode(), choose), "images/a.jpg": test_lint.JPEG})
    return dataset_lint.findings(lint(folder / choose.choice([".", "obj.data", "data.yaml", "net.cfg"]), 1))


def open_capsule(folder, choose):
    sound = (STORED / "capsule.zip").read_bytes()
    if choose.random() < 0.3:
        (folder / "capsule.zip").write_bytes(mutated(sound, choose))
    else:  # with a digest to match, as an attacker would write it
        with zipfile.ZipFile(io.BytesIO(sound)) as old, zipfile.ZipFile(folder / "capsule.zip", "w") as new:
            text = json.dumps(with_value_replaced(json.loads(old.read(archive.MANIFEST)), choose)).encode()
            changed = {archive.MANIFEST: text, archive.DIGEST: hashlib.sha256(text).hexdigest()}
            for name in old.namelist():
                new.writestr(name, changed.get(name) or old.read(name))
    with contextlib.suppress(archive.CapsuleError):
        archive.read(str(folder / "capsule.zip"))


READERS = {"log": log, "env": env, "dataset": dataset, "capsule": open_capsule}


def trouble_with(reader, seed):
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            shown = READERS[reader](Path(folder), random.Random(seed))
            console.console().render_lines(shown or "")
        except UsageError:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)
            own = next(each for each in reversed(place) if "whynan" in each.filename or each is place[0])
            return f"{type(error).__name__} at {Path(own.filename).name}:{own.lineno}"
    return "slow" if time.process_time() - began > SLOWEST_SECONDS else None


def main(reader, seconds, first=0):
    seed, until, seen = int(first), time.process_time() + float(seconds), set()
    while time.process_time() < until:
        trouble = trouble_with(reader, seed)
        if trouble and trouble not in seen:
            seen.add(trouble)
            print(f"seed {seed}: {trouble}", flush=True)
        seed += 1
    print(f"{reader}: {seed - int(first):,} inputs, {len(seen)} kinds of trouble")


if __name__ == "__main__":
    main(*sys.argv[1:])
