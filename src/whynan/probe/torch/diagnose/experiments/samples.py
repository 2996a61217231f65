"""Experiments on the batch."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....core.replay.results import OUTLIER_FACTOR, Batch
from ....core.trace.graph import Input
from ...base import internals, measure
from ...record.calls import modules_of
from ...record.program import Program
from ...replay.execution import input_name
from ...replay.intervention import Intervention


class Layout:
    """Which axis of each input runs over the samples. Shapes are all there is to go by, so this is a guess."""

    def __init__(self, program: Program, size_in_layers: int | None) -> None:
        in_order = sorted((call for call in program.calls if call.in_graph), key=lambda call: not call.opaque)
        lent = {held for call in in_order for held in call.lent_weights()}
        self.inputs = [
            (input_name(call, held), held.tensor.detach())
            for call in in_order
            for held in call.held
            if not isinstance(held.tensor, nn.Parameter)
            and held not in lent
            and not any(held.tensor is leaf for leaf in program.leaves)
            and internals.storage_of(held.tensor)
            and held.tensor.dim()
            and held.tensor.numel()
        ]
        shapes = [tensor.shape for _, tensor in self.inputs] if not program.is_update else []
        leading = Counter(shape[0] for shape in shapes)
        self.size = shapes[0][0] if shapes else 0
        # Sequences may come time first, with labels that have only the batch axis.
        second = shapes[0][1] if shapes and len(shapes[0]) > 1 else None
        labels_say_so = shapes and len(shapes[0]) > 2 and leading[self.size] == 1 and leading[second or 0]
        self._time_first = second not in (None, self.size) and bool(second == size_in_layers or labels_say_so)
        if self._time_first and second:
            self.size = second

    def by_sample(self, tensor: Tensor) -> Tensor | None:
        """A view whose first axis runs over the samples."""
        if not tensor.dim() or not tensor.numel() or internals.storage_of(tensor) is None:
            return None
        if len(tensor) == self.size:
            return tensor
        if tensor.dim() > (1 if self._time_first else 2) and tensor.shape[1] == self.size:
            return tensor.transpose(0, 1)
        return tensor.unflatten(0, (self.size, -1)) if len(tensor) % self.size == 0 else None

    def only(self, samples: list[int], tensor: Tensor) -> Tensor:
        """Flattened labels are cut down too. A mask or a table whose length is a multiple of the batch's is not."""
        rows = self.by_sample(tensor)
        if rows is None or (rows.dim() > tensor.dim() > 1):
            return tensor
        kept = rows.detach()[samples]
        if rows is tensor:
            return kept
        return kept.flatten() if tensor.dim() == 1 else kept.transpose(0, 1).contiguous()

    def describe(self, factor: float = OUTLIER_FACTOR) -> Batch:
        nonfinite: dict[str, list[int]] = {}
        outliers: set[int] = set()
        for name, tensor in self.inputs if self.size else ():
            rows = self.by_sample(tensor)
            if rows is None or measure.floats_of(rows) is None:
                continue
            sizes = rows.abs().reshape(self.size, -1).amax(1).cpu().double()
            bad = (~sizes.isfinite()).nonzero().flatten().tolist()
            if bad:
                nonfinite[name] = sorted({*nonfinite.get(name, ()), *bad})
            elif sizes.median() > 0:
                outliers.update((sizes > factor * sizes.median()).nonzero().flatten().tolist())
        return Batch(self.size, nonfinite, sorted(outliers))


class SequenceSpy(Intervention, TorchFunctionMode):
    """Recurrent and attention layers know the batch size, whichever axis the script puts it on."""

    def __init__(self) -> None:
        TorchFunctionMode.__init__(self)
        self.function_mode = self
        self.batch_size: int | None = None

    @staticmethod
    def applies_to(program: Program) -> bool:
        modules = modules_of(program.calls)
        return any(getattr(module, "batch_first", None) is False for module in modules)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward") and self.batch_size is None:
            # The hidden state and the key both have the batch on their second axis.
            state = args[1][0] if isinstance(args[1], (tuple, list)) else args[1]
            self.batch_size = state.shape[1] if state.dim() == 3 else None
        return func(*args, **(kwargs or {}))


class SamplesReplaced(Intervention):
    """Other samples take the suspects' places, so that every shape stays the same."""

    def __init__(self, layout: Layout, samples: tuple[int, ...], in_data_code: bool = False) -> None:
        # Labels selected by a mask have lost their sample axis by the time they meet the model's output.
        self.prepares_batch = in_data_code
        self._layout = layout
        self._suspects = list(samples)
        others = sorted(set(range(layout.size)) - set(samples))
        self._substitutes = [others[i % len(others)] for i in range(len(samples))]

    def enters_data_code(self, tensor: Tensor, given: Input) -> Tensor:
        return self.enters_graph(tensor, given) if tensor.dim() and len(tensor) == self._layout.size else tensor

    def enters_graph(self, tensor: Tensor, given: Input) -> Tensor:
        replaced = tensor.detach().clone()
        rows = self._layout.by_sample(replaced)
        if rows is None:
            return tensor
        rows[self._suspects] = rows[self._substitutes]
        return replaced


class InputsFilled(Intervention):
    def enters_graph(self, tensor: Tensor, given: Input) -> Tensor:
        return tensor if measure.is_finite(tensor) else torch.nan_to_num(tensor, 0, 0, 0)
