"""Turn a replay into the core's `Trace`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Callable, List, Optional

import torch
from torch import Tensor, nn

from ....core.base.locations import site_of
from ....core.trace.failure_kinds import is_matrix_op
from ....core.trace.graph import Input, Op, Role, Trace
from ....core.trace.origin import ALLOCATIONS, find_origin
from ...base import compat, internals, measure
from ...base.summaries import bad_map, readable
from ...record.calls import Held
from ...replay import intercept, threads
from ...replay.intervention import Intervention, Result, Running
from ...replay.isolated_op import IsolatedOp, exact_copy, is_repeatable
from ..experiments import replicas
from .custom_kernels import RawKernels
from .literals import Literals
from .storage_map import StorageMap, mark_unwritten

Check = Callable[[Op, IsolatedOp, List[Optional[Tensor]], intercept.Run], None]

_TAG = "whynan op"
_MOST_ISOLATED_BYTES = 1 << 30
_OPS_AFTER_A_SOLVER = 4
_LARGEST_MATRICES = 1 << 22
# These read only the shape of their first argument.
_IGNORES_FIRST = frozenset({
    *ALLOCATIONS, "copy", "fill", "zero", "uniform", "normal", "bernoulli", "random", "exponential", "zeros_like",
    "ones_like", "full_like", "rand_like", "randn_like", "randint_like", "new_zeros", "new_ones", "new_full",
})  # fmt: skip
# Their infinite arguments are bounds and orders, not values.
_TAKES_INFINITE_SETTINGS = ("norm", "clamp", "dist", "hardtanh", "nan_to_num")


class Tracer(Intervention):
    prepares_batch = True

    def __init__(
        self,
        describe_state: Callable[[Tensor, Role, str], Input],
        check: Check | None = None,
        beneath: Intervention | None = None,
    ) -> None:
        """`check` sees the live tensors of each op that can be run again. `beneath` changes the step."""
        self.op_hooks = [self._trace_op, *(beneath.op_hooks if beneath else ())]
        self.function_mode = beneath.function_mode if beneath else None
        self.differentiates_bad_loss = check is not None
        self.isolated_ops: dict[Op, IsolatedOp] = {}
        self.gradient_makers: list[Op | None] = []
        self._check, self._beneath = check, beneath or Intervention()
        self._isolated_bytes = 0
        self.trace = Trace([], None)
        self._describe_state = describe_state
        self._storage_map = StorageMap()
        self.was_read_corrupted = self._storage_map.was_read_corrupted
        self._literals = Literals(self._storage_map)
        self.raw_kernels = RawKernels(self._storage_map, self.trace, self._open)
        self._awaiting_nodes: tuple[Op, list[Tensor]] | None = None

    def begin(self, run: Running) -> None:
        super().begin(run)
        self._compiled_calls = run.program.compiled_calls()
        replicas.copy_visibly(run.undo)
        run.undo.enter_context(self.raw_kernels.following())
        self._beneath.begin(run)
        for leaf in run.program.leaves:
            self._storage_map.register(leaf, self._describe_state(leaf, Role.WEIGHT, f"of shape {list(leaf.shape)}"))
        for module in run.world.modules:
            for role, members in ((Role.WEIGHT, internals.parameters_of), (Role.BUFFER, internals.buffers_of)):
                for name, tensor in members(module).items():
                    if tensor is not None and not nn.parameter.is_lazy(tensor) and not _is_computed(tensor):
                        self._storage_map.register(
                            tensor, self._describe_state(tensor, role, run.world.name_of(module, name))
                        )
        for module in run.world.modules:  # a replay reads these only if it cannot make them again
            for _, value in (*internals.parameters_of(module).items(), *vars(module).items()):
                if _is_computed(value) and not self._storage_map.knows(value):
                    self._storage_map.register(value, Input(Role.UNTRACED))

    def given(self, tensor: Tensor, held: Held, given: Input) -> Tensor:
        tensor = self._beneath.given(tensor, held, given)
        known = self._storage_map.given_as(held.tensor)
        self._storage_map.register(tensor, known if known and known.name else given)
        if self.run.program.is_update:  # a fused optimizer may write it before any op has read it
            self._storage_map.value_of(tensor)
        return tensor

    def buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        tensor, live = self._beneath.buffer(module, name, tensor), internals.buffers_of(module)[name]
        self._storage_map.register(
            tensor, self._describe_state(live, Role.BUFFER, self.run.world.name_of(module, name))
        )
        return tensor

    def gathered(self, tensor: Tensor, module: nn.Module, name: str) -> Tensor:
        tensor = self._beneath.gathered(tensor, module, name)
        given = self._describe_state(tensor, Role.WEIGHT, self.run.world.name_of(module, name))
        self._storage_map.register(tensor, given)
        return tensor

    def stand_in(self, leaf: Tensor) -> Tensor:
        return self._beneath.stand_in(leaf)

    def enters_graph(self, tensor: Tensor, given: Input) -> Tensor:
        # Data code that only passed a bad value along adds nothing: the value came with the batch.
        value = self._storage_map.value_of(tensor)
        source = find_origin(value).given if value.bad else None
        if source is not None and source.role is Role.BATCH:
            self._storage_map.register(tensor, replace(given, role=Role.BATCH, computed_at=source.computed_at))
        return tensor

    def end(self, result: Result) -> None:
        if result.symptom is not None:
            self.trace.symptom = self.raw_kernels.value_of(result.symptom, in_doubt=True)
        elif result.raised:  # what it checked is the last NaN that it looked at
            values = [value for op in reversed(self.trace.ops) for value in (*op.outputs, *op.inputs) if value.bad]
            self.trace.symptom = next((value for value in values if value.nan), next(iter(values), None))
            refused = [op for op in self.trace.ops[-_OPS_AFTER_A_SOLVER:] if is_matrix_op(op.name) and op.outputs]
            is_solver = self.run.call is not None and self.run.call.failure is internals.SolverError
            if refused and is_solver and not any(value.bad for value in refused[-1].inputs):
                self.trace.symptom = refused[-1].outputs[0]
        self.gradient_makers = [None if g is None else self._storage_map.value_of(g).producer for g in result.gradients]
        self._awaiting_nodes = None

    def _trace_op(self, proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tag_nodes()
        op = self._open(intercept.name_of(func))
        op.kernel, op.is_builtin = str(func), func.namespace == "aten"
        if intercept.only_reshapes(func):
            result = proceed(func, args, kwargs)
            if op.name == "lift_fresh":
                self._note_literal(result, op)
            self._await_nodes(op, intercept.tensors_of(result))
            return result
        read = (args[1:] if op.name in _IGNORES_FIRST else args, {k: v for k, v in kwargs.items() if k != "out"})
        operands = intercept.tensors_of(read)
        op.inputs = list(map(self.raw_kernels.value_of, operands))
        if not any(part in op.name for part in _TAKES_INFINITE_SETTINGS):
            op.scalars = [leaf for leaf in compat.tree_leaves(read) if isinstance(leaf, float)]
        self._literals.unwrap(op)
        written = intercept.written_by(func, args, kwargs)
        isolated = live = IsolatedOp(func, args, kwargs)
        if written and all(map(internals.storage_of, written)):
            isolated = live.mapped(lambda a: exact_copy(a) if any(a is tensor for tensor in written) else a)
        result = proceed(func, args, kwargs)
        outputs = list({id(tensor): tensor for tensor in (*intercept.tensors_of(result), *written)}.values())
        if op.name in ALLOCATIONS:
            mark_unwritten(result, spares_lone_nan=not self.raw_kernels.may_be_running)
        op.outputs = [self._storage_map.write(op, tensor) for tensor in outputs]
        if op.makes_new_harm and not written:
            op.inputs = [self.raw_kernels.value_of(tensor, in_doubt=True) for tensor in operands]
        op.device = str(outputs[0].device) if outputs else op.device
        op.is_transfer = op.name in ("to_copy", "copy") and len({t.device for t in (*live.inputs, *outputs)}) > 1
        op.index = len(self.trace.ops)
        self.trace.ops.append(op)
        if op.name == "where":
            _recognise_logdet(op)
        if op.makes_new_harm or ("c10d" in func.namespace and any(value.bad for value in op.outputs)):
            _locate_failure(op, isolated, outputs)
        if is_matrix_op(op.name):
            op.condition = _condition_number(isolated.inputs[0])
        if (self._check is not None or op.makes_new_harm) and is_repeatable(func, args, kwargs):
            self._keep(op, isolated, live.outputs_in(result), proceed)
        self._await_nodes(op, outputs)
        return result

    def _note_literal(self, tensor: Tensor, op: Op) -> None:
        call = self.run.call
        if self.raw_kernels.may_be_running:
            self.raw_kernels.made_from_array(tensor)
        else:
            self._literals.note(tensor, op, is_in_model=call is not None and (call.in_graph or call.opaque))

    def _open(self, name: str) -> Op:
        where, modules = self.run.locate()
        call, node = self.run.call, internals.running_node()
        op = Op(len(self.trace.ops), name, "forward", [], kernel=name)
        op.replica = threads.current.number
        op.compiled = call in self._compiled_calls
        runs_python = bool(where.inner or modules)
        # Python code that records gradients during a backward pass is a checkpoint's second forward pass.
        if node is not None and not (runs_python and torch.is_grad_enabled()):
            op.phase = "backward"
        made_by = node.metadata.get(_TAG) if node is not None else None
        if call is not None:
            where = where.or_else(call.where)
            op.prepares_batch = not call.in_graph and not self.run.program.is_update
        op.site, op.inner_site, op.module = site_of(where.user), site_of(where.inner), next(iter(modules), None)
        if made_by is not None and not runs_python:
            op.forward, op.compiled, op.replica = made_by.subject, made_by.compiled, made_by.replica
            op.site, op.inner_site, op.module = made_by.site, made_by.inner_site, made_by.module
        elif made_by is not None:
            op.site, op.module = op.site or made_by.site, op.module or made_by.module
        if self.run.program.is_update:
            op.phase = "update"
        return op

    def _await_nodes(self, op: Op, outputs: list[Tensor]) -> None:
        self._awaiting_nodes = (op, outputs)

    def _tag_nodes(self) -> None:
        """Autograd attaches an op's node after the kernel returns, so it is tagged when the next op arrives."""
        if self._awaiting_nodes is None:
            return
        (op, outputs), self._awaiting_nodes = self._awaiting_nodes, None
        for tensor in (*outputs, *map(internals.base_of, outputs)):
            node = None if tensor is None else internals.node_of(tensor)
            if node is not None:
                node.metadata.setdefault(_TAG, op)

    def _keep(self, op: Op, isolated: IsolatedOp, outputs: list[Tensor | None], proceed: intercept.Run) -> None:
        if not any(output is not None for output in outputs):
            return
        if self._check is not None:
            self._check(op, isolated, outputs, proceed)
        elif all(map(math.isfinite, op.scalars)) and self._isolated_bytes + isolated.size <= _MOST_ISOLATED_BYTES:
            self._isolated_bytes += isolated.size
            kept = self.isolated_ops[op] = isolated.copy()
            kept.seen = [None if output is None else output.detach().to("cpu", copy=True) for output in outputs]


def _recognise_logdet(where: Op) -> None:
    """PyTorch computes logdet as `where(sign == -1, nan, logabsdet)`, on the results of slogdet."""
    makers = [value.producer for value in where.inputs if value.producer is not None]
    if [maker.name for maker in makers] != ["eq", "scalar_tensor", "linalg_slogdet"]:
        return
    if makers[2].site == where.site and where.inputs[1].nan and not where.inputs[2].bad:
        where.name, where.kind, where.inputs = "logdet", "linalg_logdet", makers[2].inputs


def _locate_failure(op: Op, isolated: IsolatedOp, outputs: list[Tensor]) -> None:
    """Note where the op broke, while its operands still exist."""
    value, output = next((value, output) for value, output in zip(op.outputs, outputs) if value.bad)
    if internals.storage_of(output) is None or output.is_complex():
        return
    value.bad_map, output = bad_map(output), readable(output)
    broken = (output.isnan() if value.nan else output.isinf()).cpu()
    if output.dim():
        op.broken_rows = broken.reshape(len(output), -1).any(1).nonzero().flatten().tolist()
    operands = [arg for arg in isolated.args if isinstance(arg, (Tensor, int, float))]
    is_real = not any(tensor.is_complex() for tensor in isolated.inputs)
    if torch.Tag.pointwise in isolated.func.tags and not is_matrix_op(op.kind) and is_real and broken.any():
        first = int(broken.flatten().to(torch.uint8).argmax())
        at = tuple(first // output.shape[axis + 1 :].numel() % length for axis, length in enumerate(output.shape))
        op.broken_element = [
            float(arg.expand(output.shape)[at] if isinstance(arg, Tensor) else arg) for arg in (*operands, output)
        ]


def _condition_number(matrices: Tensor) -> float | None:
    if matrices.dim() < 2 or not 0 < matrices.numel() <= _LARGEST_MATRICES or not measure.is_finite(matrices):
        return None
    host = matrices.detach().cpu()
    singular_values = torch.linalg.svdvals(host.to(torch.complex128 if host.is_complex() else torch.float64))
    return float((singular_values[..., 0] / singular_values[..., -1]).nan_to_num(math.inf, math.inf).max())


def _is_computed(value: Any) -> bool:
    return type(value) is Tensor and internals.node_of(value) is not None
