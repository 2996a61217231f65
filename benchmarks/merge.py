"""How long merging the evidence of 1,024 ranks takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WHYNAN = [sys.executable, "-m", "whynan"]
RANKS = 1024
JOB = Path(__file__).resolve().parent / "workloads" / "torch_ddp.py"


def merge_seconds(folder: Path) -> float:
    """One real rank's evidence, with a full history, is copied to 128 machines of 8 ranks each."""
    sample = next(folder.glob("whynan-out/runs/*/*.evidence.json"))
    evidence = json.loads(sample.read_text())
    evidence["history"] = {name: (values * 600)[:600] for name, values in evidence["history"].items()}
    for rank in range(RANKS):
        run = folder / f"machine-{rank // 8}" / "runs" / "run"
        run.mkdir(parents=True, exist_ok=True)
        (run / next(sample.parent.glob("job-*")).name).touch()
        evidence["rank"].update(rank=rank, size=RANKS)
        (run / f"{rank}.evidence.json").write_text(json.dumps(evidence))
    began = time.perf_counter()
    said = subprocess.check_output([*WHYNAN, "report", *folder.glob("machine-*")], text=True)
    assert f"on {RANKS:,} ranks" in said, said
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [*WHYNAN, "run", "--", sys.executable, JOB, "whynan"]
        subprocess.run(command, cwd=folder, input=b"\n" * 3, capture_output=True, check=True)
        print(f"merging {RANKS:,} ranks: {merge_seconds(folder):.1f} s")


if __name__ == "__main__":
    main()
