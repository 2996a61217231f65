"""What a remedy costs, against the same fix written into the script by hand.

python benchmarks/heal.py [ROUNDS]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve().parent / "workloads" / "torch_faulty.py"


def seconds(fault, way):
    prefix = [sys.executable, "-m", "whynan", "run", "--heal", "--"] if way == "healed" else []
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        command = [*prefix, sys.executable, SCRIPT, way, fault]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        if prefix:
            heal = json.loads(Path(folder, "whynan-out/report.json").read_text())["heal"]
            if [action["action"] for action in heal["actions"]] != [fault] or heal["steps_redone"] != 1:
                sys.exit(f"Expected one {fault}, and got {heal['actions']}")
    return json.loads(done.stdout)["seconds"]


for fault in ("widen", "kernel"):
    rounds = [[seconds(fault, way) for way in ("by_hand", "healed")] for _ in range(int((sys.argv[1:] or [3])[0]))]
    by_hand, healed = map(min, zip(*rounds, strict=True))
    print(f"{fault}: {by_hand * 1000:.1f} ms a step by hand, {healed / by_hand:.3f}x healed", flush=True)
