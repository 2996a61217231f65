"""What `whynan replay` runs in the interpreter that has JAX."""

from functools import partial

from ...oplist.capsule import unpacking
from ..base.framework import FRAMEWORK

replay = partial(unpacking.replay, FRAMEWORK)
