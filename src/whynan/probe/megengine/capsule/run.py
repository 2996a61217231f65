"""What `whynan replay` runs on a MegEngine capsule."""

from __future__ import annotations

from typing import Any

from ...oplist.capsule import unpacking
from ..base.framework import MEGENGINE


def replay(manifest: dict[str, Any], arrays: dict[str, bytes], device: str | None) -> dict[str, Any]:
    return unpacking.replay(MEGENGINE, manifest, arrays, device)
