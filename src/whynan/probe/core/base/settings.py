"""What the launcher tells the probe. It travels in the environment, so child processes inherit it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import Any

from .stop_policy import WHEN_DEAD

DEFAULT_BUDGET_SECONDS = 60.0
_REMEDIES = "given-remedies.json"


@dataclass(frozen=True)
class Settings:
    run_folder: str
    stop: str = WHEN_DEAD
    budget_seconds: float = DEFAULT_BUDGET_SECONDS
    audit: bool = False
    heal: bool = False
    scan_all: bool = False
    log_findings: bool = False
    # Compute one step in so many again, and compare.
    recheck: int = 0
    # As `Remedy.to_json` gives them, to apply from the first step.
    remedies: list[dict[str, Any]] = field(default_factory=list)
    # For comparing two runs: end after so many steps, start from this seed, and keep off the accelerators.
    steps: int | None = None
    seed: int | None = None
    cpu_only: bool = False

    def to_environment(self) -> dict[str, str]:
        """The remedies go in a file, since a variable holds only 128 KB."""
        options = {**vars(self), "remedies": bool(self.remedies)}
        if self.remedies:
            with open(os.path.join(self.run_folder, _REMEDIES), "w", encoding="utf-8") as file:
                json.dump(self.remedies, file)
        folder, text = options.pop("run_folder"), json.dumps(options)
        # DeepSpeed's launcher gives other nodes the names that start with PYTHON, and does not escape their values.
        carried = os.fsencode(f"{text}\n{folder}").hex()
        return {"WHYNAN_RUN": folder, "WHYNAN_OPTIONS": text, "PYTHON_WHYNAN": carried}

    @classmethod
    def from_environment(cls) -> Settings:
        folder, options = os.environ["WHYNAN_RUN"], json.loads(os.environ["WHYNAN_OPTIONS"])
        if options.pop("remedies"):
            with open(os.path.join(folder, _REMEDIES), encoding="utf-8") as file:
                options["remedies"] = json.load(file)
        return cls(folder, **options)
