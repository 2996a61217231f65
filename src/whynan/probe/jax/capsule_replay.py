"""What `whynan replay` runs in the interpreter that has JAX."""

from functools import partial

from ..core.oplist import unpacking
from .framework import FRAMEWORK

replay = partial(unpacking.replay, FRAMEWORK)
