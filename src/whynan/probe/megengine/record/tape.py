"""Record a step's forward ops as a graph. It holds the tensors that came in, and none that an op made."""

from __future__ import annotations

import copy
import itertools
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from megengine import Parameter, Tensor
from megengine import functional as F

from ...core.base.locations import Where
from ...core.trace.graph import Role
from ..base import internals
from ..base.internals import value_number

# Ops outside a GradManager may be preparing the next batch, or may be an evaluation that never ends.
_MOST_IDLE_VALUES = 5000
_MOST_IDLE_ELEMENTS = 4 << 20
# Several backward passes may share a batch, as in a GAN. What outlives more of them is no batch.
_STEPS_A_BATCH_LASTS = 3
_SELECTIONS = ("Subtensor", "IndexingMultiAxisVec")
_NEVER_REPEATED = ("CollectiveComm", "RemoteSend", "RemoteRecv", "InplaceAdd", "ExternOpr")


class Entry(NamedTuple):
    order: int
    # An op, a `Function` as it was before its call, or None for `detach`.
    op: Any
    inputs: list[Ref]
    output_count: int
    device: Any
    where: Where
    module: Any
    autocast: bool


class Ref:
    """A value: an output of an entry, or a tensor that was given."""

    __slots__ = ("entry", "hides_gradient", "index", "is_attached", "owner", "role", "tensor", "uses_weights")

    def __init__(self, entry: Entry | None, index: int, uses_weights: bool) -> None:
        self.entry, self.index, self.uses_weights = entry, index, uses_weights
        self.tensor: Any = None
        self.role = Role.CONSTANT
        # The script's own tensor object, by which a weight or buffer is named; or else the name.
        self.owner: Any = None
        self.is_attached = False
        # It was computed from weights, by ops that the tape lacks.
        self.hides_gradient = False


class Tape:
    def __init__(self) -> None:
        self.modules: list[Any] = []
        self.outermost_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.managers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.statistics: dict[int, Any] = {}
        self.earlier_statistics: dict[int, Any] = {}
        # Some ops of this step ran unseen, so a given tensor may in truth be their result.
        self.has_gap = not internals.SEES_EVERY_OP
        self.is_in_function = False
        self._function_repeats = True
        # The last op, if it multiplied by a number that no weight went into: its result, the operand and the number.
        self._product: tuple[Ref, Any, Any] | None = None
        self._refs: dict[int, Ref] = {}
        self._declared: dict[int, tuple[Role, Any]] = {}
        self._from_weights: set[int] = set()
        self._ages: dict[int, int] = {}
        self._elements = 0
        self._order = itertools.count()

    @property
    def is_recording(self) -> bool:
        return any(map(internals.is_recording, self.managers))

    def record(self, op: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        name = type(op).__name__
        is_random = name.endswith("RNG")
        if self.is_in_function:
            self._function_repeats &= not (is_random or name == "Dropout" or name in _NEVER_REPEATED)
        elif is_random or name in _NEVER_REPEATED:
            self._keep(outputs, Role.CONSTANT if is_random and name != "ShuffleRNG" else Role.UNTRACED)
        elif name == "Dropout":
            self._record_dropout(op, inputs[0], outputs[0])
        elif name in _SELECTIONS and self._picks_samples(op, inputs):
            self._keep(outputs, Role.BATCH)
        elif outputs:
            refs = [self.ref(tensor) for tensor in inputs]
            result, self._product = self._add(op, refs, outputs), None
            if name == "Elemwise" and len(refs) == 2 and refs[0].uses_weights != refs[1].uses_weights:
                operand, number = inputs if refs[0].uses_weights else inputs[::-1]
                if op.mode == type(op).Mode.MUL:
                    self._product = result, internals.snapshot(operand), internals.snapshot(number)
        if (len(self._refs) > _MOST_IDLE_VALUES or self._elements > _MOST_IDLE_ELEMENTS) and not self.is_recording:
            self.release()

    def factors_of(self, loss: Any) -> Sequence[Any]:
        product = self._product
        return product[1:] if product is not None and product[0] is self.ref(loss) else ()

    def ref(self, tensor: Any) -> Ref:
        number = value_number(tensor)
        ref = self._refs.get(number)
        if ref is None:
            ref = self.given(tensor, *self._declared.get(number) or (self._role_of(tensor, number), None))
        return ref

    def given(self, tensor: Any, role: Role, owner: Any = None) -> Ref:
        ref = self._refs[value_number(tensor)] = _given(internals.snapshot(tensor), role)
        ref.owner = owner
        ref.hides_gradient = role is Role.UNTRACED and owner is None and internals.needs_gradient(tensor)
        if role not in (Role.WEIGHT, Role.BUFFER):
            self._elements += math.prod(internals.shape_of(tensor))
        return ref

    def declare_gradient(self, gradient: Any) -> None:
        """So that it does not pass for a batch if an op takes it."""
        self._from_weights.add(value_number(gradient))

    def attached(self, tensor: Any, earlier_number: int) -> None:
        """A GradManager gives a tensor a new value, and a second manager gives it a third."""
        ref = self._refs.get(earlier_number)
        if ref is None or not ref.is_attached:
            ref = self.given(tensor, Role.WEIGHT if isinstance(tensor, Parameter) else Role.UNTRACED, tensor)
        ref.is_attached = True
        self._refs[value_number(tensor)] = ref

    def renumbered(self, tensor: Any, earlier_number: int) -> None:
        """A value gets a new number with each name: a module names its tensors, and they name what is assigned."""
        if earlier_number in self._refs:
            self._refs[value_number(tensor)] = self._refs[earlier_number]
        elif earlier_number in self._from_weights:
            self._from_weights.add(value_number(tensor))

    def detached(self, tensor: Any, result: Any) -> None:
        if not self.is_in_function:
            self.record(None, [tensor], [result])

    def enter_module(self, module: Any) -> None:
        if not self.modules:
            self.outermost_modules[id(module)] = module
        for name, held in vars(module).items():
            if isinstance(held, Tensor):
                number, is_weight = value_number(held), isinstance(held, Parameter)
                self._declared[number] = Role.WEIGHT if is_weight else Role.BUFFER, held
                ref = self._refs.get(number)
                if is_weight and ref is not None and ref.owner is None and not internals.needs_gradient(held):
                    del self._refs[number]  # how a frozen weight was initialised is no part of the step
                if name.startswith("running_"):
                    self.statistics[id(held)] = held
                    self.earlier_statistics.setdefault(id(held), internals.snapshot(held))

    def enter_function(self, function: Any) -> Any:
        """A `Function` has a derivative of its own, so it is one entry. Its copy has none of the tensors it saves."""
        self.is_in_function = self._function_repeats = True
        return copy.copy(function)

    def leave_function(self, function: Any, inputs: Sequence[Any], result: Any) -> None:
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if self._function_repeats:
            self.record(function, inputs, outputs)
        else:
            self._keep(outputs, Role.UNTRACED)

    def end_step(self) -> None:
        if self.is_recording:
            return
        self._ages = {n: self._ages.get(n, 0) + 1 for n, ref in self._refs.items() if ref.entry is None}
        self._from_weights = set()
        self.release()
        self._declared.clear()
        self.statistics.clear()
        self.earlier_statistics.clear()
        self.has_gap = not internals.SEES_EVERY_OP

    def release(self) -> None:
        """Let go of every tensor. A result that is used later counts as given."""
        for remembered in (self._from_weights, self._declared):
            if len(remembered) > 20 * _MOST_IDLE_VALUES:
                remembered.clear()
        self._from_weights.update(number for number, ref in self._refs.items() if ref.uses_weights)
        self._refs, self._elements, self._product = {}, 0, None

    def _role_of(self, tensor: Any, number: int) -> Role:
        if number in self._from_weights or internals.needs_gradient(tensor):
            return Role.UNTRACED
        is_lasting = self._ages.get(number, 0) >= _STEPS_A_BATCH_LASTS
        return Role.CONSTANT if is_lasting or not internals.shape_of(tensor) else Role.BATCH

    def _add(self, op: Any, inputs: list[Ref], outputs: Sequence[Any]) -> Ref:
        where, module = internals.LOCATOR.locate(sys._getframe(2)), self.modules[-1] if self.modules else None
        device, autocast = outputs[0].device, internals.is_autocasting()
        entry = Entry(next(self._order), op, inputs, len(outputs), device, where, module, autocast)
        uses_weights = any(ref.uses_weights for ref in inputs)
        for index, tensor in enumerate(outputs):
            ref = self._refs[value_number(tensor)] = Ref(entry, index, uses_weights)
        return ref

    def _keep(self, outputs: Sequence[Any], role: Role) -> None:
        for tensor in outputs:
            self.given(tensor, role)

    def _picks_samples(self, op: Any, inputs: Sequence[Any]) -> bool:
        """Rows of a data set that lives on the device are the batch, and the rest of it is no part of the step."""
        number = value_number(inputs[0])
        source = self._refs.get(number)
        if not op.items or op.items[0][0] != 0 or number in self._declared:
            return False
        is_data = source.entry is None and not source.uses_weights if source else number not in self._from_weights
        is_data = is_data and not internals.needs_gradient(inputs[0])
        return is_data and not any(self.ref(index).uses_weights for index in inputs[1:])

    def _record_dropout(self, op: Any, operand: Any, result: Any) -> None:
        """The kernel's own mask has another layout on each device, so the draws are read from the result."""
        zero = Tensor(0, dtype=result.dtype, device=result.device)
        is_kept = F.logical_or(result.detach() != zero, operand.detach() == zero)
        scale = Tensor(1 / (1 - op.drop_prob), dtype=result.dtype, device=result.device)
        switch, multiply = (internals.make_op("Elemwise", {"mode": mode}) for mode in ("SWITCH_GT0", "MUL"))
        kept = self._add(switch, [_given(is_kept, Role.CONSTANT), self.ref(operand)], [result])
        self._add(multiply, [kept, _given(scale, Role.CONSTANT)], [result])
        self._elements += math.prod(internals.shape_of(result))


def _given(tensor: Any, role: Role) -> Ref:
    ref = Ref(None, 0, role in (Role.WEIGHT, Role.SLOT, Role.UNTRACED))
    ref.tensor, ref.role = tensor, role
    return ref
