"""What the name of one of PyTorch's functions says about it."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import compat

_RANDOM = ("rand", "dropout", "rrelu", "gumbel", "normal", "bernoulli", "multinomial", "poisson", "uniform",
           "exponential", "cauchy", "geometric", "gamma", "dirichlet", "binomial", "attention")  # fmt: skip
_NOT_COMPUTATION = frozenset({
    "__set__", "__delete__", "__len__", "__iter__", "__hash__", "__repr__", "__deepcopy__", "__reduce_ex__",
    "__setstate__", "backward", "dim", "size", "stride", "numel", "numpy", "tolist", "requires_grad_", "retain_grad",
    "share_memory_", "record_stream", "untyped_storage", "_set_grad_enabled",
})  # fmt: skip
# They read no tensor and make whole numbers, which a replay takes as they are.
_INDEX_DRAWS = frozenset({"randint", "randperm"})
VIEW_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_INSPECTIONS = frozenset({"item", "isnan", "isinf", "isfinite", "__float__", "__format__"})
_WRITERS = frozenset({"__setitem__", "register_hook", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__",
                      "__ipow__", "__imod__", "__ifloordiv__", "__iand__", "__ior__", "__ixor__"})  # fmt: skip


@compat.hidden_from_compiler
def writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    return (name[-1] == "_" and name[-2] != "_") or name in _WRITERS or bool(kwargs and kwargs.get("inplace"))


@compat.hidden_from_compiler
def is_random(name: str) -> bool:
    return any(part in name for part in _RANDOM) and name not in ("lgamma", "digamma")


class Traits(NamedTuple):
    is_recorded: bool
    inspects: bool
    writes: bool
    draws: bool


@compat.hidden_from_compiler
def traits_of(name: str) -> Traits:
    is_recorded = name not in _NOT_COMPUTATION and name not in _INDEX_DRAWS
    return Traits(is_recorded, name in _INSPECTIONS, writes_in_place(name, {}), is_random(name))
