"""What each result of a jaxpr was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..base import internals


class Flow(NamedTuple):
    # Through floating-point values all the way, as a loss is and an accuracy is not.
    from_forward_pass: bool = False
    from_gradients: bool = False
    # The inputs that reach it without being differentiated through, as a weight reaches its updated self.
    carried: frozenset[int] = frozenset()

    def joined(self, other: Flow) -> Flow:
        return Flow(self[0] or other[0], self[1] or other[1], self.carried | other.carried)


class Flows:
    def __init__(self, closed: Any) -> None:
        # The inputs that a differentiated function reads.
        self.read: set[int] = set()
        count = len(internals.opened(closed)[0].invars)
        self.results = self._through(closed, [Flow(carried=frozenset({at})) for at in range(count)])

    def _through(self, closed: Any, inputs: Sequence[Flow]) -> list[Flow]:
        jaxpr, _ = internals.opened(closed)
        known = dict(zip(jaxpr.invars, inputs))

        def read(atoms: Sequence[Any]) -> list[Flow]:
            return [Flow() if isinstance(atom, internals.Literal) else known.get(atom, Flow()) for atom in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._of(eqn, read(eqn.invars))))
        return read(jaxpr.outvars)

    def _of(self, eqn: Any, inputs: list[Flow]) -> list[Flow]:
        name, params, scope = eqn.primitive.name, eqn.params, internals.scope_of(eqn)
        everything = reduce(Flow.joined, inputs, Flow())
        if scope != internals.OUTSIDE:
            self.read |= everything.carried
            everything = Flow(
                everything.from_forward_pass or bool(everything.carried),
                everything.from_gradients or scope == internals.BACKWARD,
            )
        elif name in (*internals.CALLS, "shard_map"):
            return self._through(internals.body_of(eqn), inputs)
        elif name == "scan":
            return self._looping(internals.body_of(eqn), inputs, *internals.scan_sizes(eqn))
        elif name == "while":
            return self._looping(
                params["body_jaxpr"], inputs[params["cond_nconsts"] :], params["body_nconsts"], len(eqn.outvars)
            )
        elif name == "cond":
            branches = [self._through(branch, inputs[1:]) for branch in params["branches"]]
            return [reduce(Flow.joined, results) for results in zip(*branches)]
        elif len(eqn.outvars) == len(inputs) > 1:  # a collective or a barrier, over several values that stay apart
            return (
                inputs
                if name.startswith(("psum", "pvary", "optimization_barrier", "device_put"))
                else [everything] * len(inputs)
            )
        counted = everything._replace(from_forward_pass=False)
        return [everything if _is_float(result) else counted for result in eqn.outvars]

    def _looping(self, body: Any, inputs: list[Flow], first: int, count: int) -> list[Flow]:
        """Once is enough to see what one turn does to the carry. Later turns would blur loss and gradients."""
        results = self._through(body, inputs)
        return [new.joined(old) for new, old in zip(results, inputs[first : first + count])] + results[count:]


def _is_float(variable: Any) -> bool:
    return hasattr(variable.aval, "dtype") and bool(jnp.issubdtype(variable.aval.dtype, jnp.inexact))
