"""The optimisations that TensorFlow applies to a function, and how to run it without one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...core.replay.results import Advice
from ..base import internals
from ..record.functions import Function
from ..record.graph_copies import GraphCopy, Path

XLA, CLUSTERING, GRAPH_OPTIMIZER = "jit_compile", "auto_clustering", "graph_optimizer"
_PASSES = ("constant_folding", "arithmetic_optimization", "remapping", "layout_optimizer")
OPTIMISATIONS = (XLA, CLUSTERING, GRAPH_OPTIMIZER, *_PASSES)
_OPTIONS = "tf.config.optimizer.set_experimental_options({{{!r}: {}}})"
UNCOMPILED = Advice("Run the step eagerly, which is slower.", "tf.config.run_functions_eagerly(True)")


def optimisations_of(function: Function, attrs: Sequence[Any]) -> dict[str, Advice]:
    """The smallest change first."""
    found = {}
    if any(each.is_compiled for each in function.everything()):
        found[XLA] = Advice("Do not compile the step with XLA.", "jit_compile=False  # in compile() or tf.function")
    if function.is_compiled:  # the graph optimiser does not see such a function
        return found
    if _config_in(attrs).graph_options.optimizer_options.global_jit_level > 0:
        found[CLUSTERING] = Advice("Turn XLA's automatic clustering off.", "tf.config.optimizer.set_jit(False)")
    for name in _PASSES:
        found[name] = Advice(f"Turn the graph optimiser's {name} off.", _OPTIONS.format(name, False))
    found[GRAPH_OPTIMIZER] = Advice("Turn the graph optimiser off.", _OPTIONS.format("disable_meta_optimizer", True))
    return found


def _config_in(attrs: Sequence[Any]) -> Any:
    return tf.compat.v1.ConfigProto.FromString(dict(zip(attrs[::2], attrs[1::2])).get("config_proto") or b"")


def attrs_without(optimisation: str | None, attrs: Sequence[Any]) -> Sequence[Any]:
    if optimisation in (None, XLA):
        return attrs
    config = _config_in(attrs)
    options = config.graph_options
    if optimisation == CLUSTERING:
        options.optimizer_options.global_jit_level = options.optimizer_options.OFF
    elif optimisation == GRAPH_OPTIMIZER:
        options.rewrite_options.disable_meta_optimizer = True
    else:
        setattr(options.rewrite_options, str(optimisation), options.rewrite_options.OFF)
    named = {**dict(zip(attrs[::2], attrs[1::2])), "config_proto": config.SerializeToString()}
    return [each for pair in named.items() for each in pair]


def without_xla(graph_copy: GraphCopy, function: Function, path: Path | None) -> None:
    for holder in (graph_copy.definition, *graph_copy.definition.node_def):
        holder.attr.pop(internals.MUST_COMPILE, None)
