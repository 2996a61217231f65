"""What the launcher tells the probe. It travels in the environment, so child processes inherit it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

from .stop_policy import WHEN_DEAD

DEFAULT_BUDGET_SECONDS = 60.0


@dataclass(frozen=True)
class Settings:
    run_folder: str
    stop: str = WHEN_DEAD
    budget_seconds: float = DEFAULT_BUDGET_SECONDS
    audit: bool = False
    heal: bool = False
    # As `Remedy.to_json` gives them, to apply from the first step.
    remedies: list[dict[str, str]] = field(default_factory=list)
    # For comparing two runs: end after so many steps, start from this seed, and keep off the accelerators.
    steps: int | None = None
    seed: int | None = None
    cpu_only: bool = False

    def to_environment(self) -> dict[str, str]:
        options = asdict(self)
        return {"WHYNAN_RUN": options.pop("run_folder"), "WHYNAN_OPTIONS": json.dumps(options)}

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(os.environ["WHYNAN_RUN"], **json.loads(os.environ["WHYNAN_OPTIONS"]))
