"""A rank's part of a sharded rescue, under the keys that `torch.distributed.checkpoint.state_dict` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, BinaryIO, Callable, NamedTuple, Tuple

import torch
from torch import Tensor, nn

from ...core.stop.rescue import NoRescue
from ..base import checkpoint_internals, internals, measure, shard_internals
from ..base.checkpoint_internals import Chunk
from ..base.shard_internals import Block, Span
from ..base.summaries import dtype_name
from .shard_layout import Share, cut, modules_in, shares_of

Path = Tuple[Any, ...]
_STAGE = "stage_"
_LOADING = """\
weights, slots = get_state_dict({model}, {optimizer})
dcp.load({{"{model_key}": weights}}, checkpoint_id=rescue)
dcp.load({{"{optimizer_key}": slots}}, checkpoint_id=rescue, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
set_state_dict({model}, {optimizer}, model_state_dict=weights, optim_state_dict=slots)"""
_LOADING_WEIGHTS = """\
weights = get_model_state_dict({model})
dcp.load({{"{model_key}": weights}}, checkpoint_id=rescue)
set_model_state_dict({model}, weights)"""
_LOADING_INTO_ZERO = """\
for name, weight in {model}.state_dict(keep_vars=True).items():  # after deepspeed.initialize
    whole = torch.empty(getattr(weight, "ds_shape", weight.shape), device=weight.device)
    dcp.load({{"{model_key}": {{name: whole if hasattr(weight, "ds_shape") else weight}}}}, checkpoint_id=rescue)
    if hasattr(weight, "ds_shape"):
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(whole)
        if weight.requires_grad:
            group, part = weight.ds_process_group, weight.ds_tensor.numel()
            padded = torch.nn.functional.pad(whole.flatten(), (0, group.size()))
            deepspeed.utils.safe_set_local_fp32_param(weight, padded.narrow(0, group.rank() * part, part))"""


class Model(NamedTuple):
    module: nn.Module
    # What the script calls it.
    variable: str | None
    stage: int | None


class SavedOptimizer(NamedTuple):
    weights: list[Tensor]
    # As its `state_dict` would give it.
    state: dict[str, Any]
    variable: str | None


class ShardedRescue:
    def __init__(
        self,
        models: list[Model],
        optimizers: list[SavedOptimizer],
        roots: list[nn.Module],
        saved_value: Callable[[Tensor], Tensor | None],
        plain: Callable[[Any], Any],
    ) -> None:
        self._models, self._optimizers, self._saved_value, self._plain = models, optimizers, saved_value, plain
        masters = shard_internals.master_spans(roots)
        self._shares = [shares_of(model.module, masters) for model in models]

    def _keys(self, at: int) -> dict[str, str]:
        """Stages may use the same names for other weights."""
        stage = self._models[at].stage
        prefix, suffix = ("", f"_{at}" * bool(at)) if stage is None else (f"{_STAGE}{stage}.", "")
        return {"model_key": f"{prefix}model{suffix}", "optimizer_key": f"{prefix}optimizer{suffix}"}

    def _optimizers_of(self, at: int) -> list[SavedOptimizer]:
        own = {id(_known_as(share)) for share in self._shares[at]}
        return [each for each in self._optimizers if not own.isdisjoint(map(id, each.weights))]

    def write(self, file: BinaryIO) -> list[Any]:
        chunks = []
        with torch.no_grad(), internals.no_modes():
            for path, value, place in self._values():
                dtype = dtype_name(value.dtype) if isinstance(value, Tensor) else None
                place = place or (Block(value.shape, [0] * value.dim()) if dtype else Block((), ()))
                if dtype:  # so that the index can tell a weight that nobody wrote
                    chunks.append(Chunk(path, dtype, place.shape, (), (0,), 0, 0))
                for offsets, piece in cut(value, place) if dtype else [((), value)]:
                    at = file.tell()
                    # A view would be saved with all the memory under it.
                    internals.save(piece.to("cpu", copy=True) if dtype else piece, file)
                    sizes = piece.shape if dtype else ()
                    chunks.append(Chunk(path, dtype, place.shape, offsets, sizes, at, file.tell() - at))
        return chunks

    def _values(self) -> Iterator[tuple[Path, Any, Span | Block | None]]:
        for at, (model, shares) in enumerate(zip(self._models, self._shares)):
            model_key, optimizer_key = self._keys(at).values()
            for share in shares:
                values, place = self._saved_value(share.holder), share.place
                if values is None or (isinstance(place, Span) and values.numel() < place.at + place.length):
                    raise NoRescue(f"{share.name} is not in memory")
                if share.holder.requires_grad and any(measure.has_nan(piece) for _, piece in cut(values, place)):
                    raise NoRescue("the weights held NaN from the start")
                yield (model_key, share.name), values, place
            for prefix, module in modules_in(model.module):
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    yield from _flattened((model_key, f"{prefix}_extra_state"), self._plain(module.get_extra_state()))
            groups = 0
            for optimizer in self._optimizers_of(at):
                named = [share for share in shares if share.is_first_name]
                yield from _slots((optimizer_key, "state"), optimizer, named)
                for group in optimizer.state["param_groups"]:
                    members = {id(optimizer.weights[index]) for index in group["params"]}
                    names = [share.name for share in named if id(_known_as(share)) in members]
                    # ZeRO's groups hold no weights between its updates.
                    content = {
                        key: value for key, value in {**group, "params": names}.items() if names or key != "params"
                    }
                    yield from _flattened((optimizer_key, "param_groups", groups), content)
                    groups += 1

    def write_index(self, lists: dict[str, list[Any]], file: BinaryIO) -> None:
        found: dict[Path, dict[Path, tuple[str, Chunk]]] = {}
        sizes = {}
        for name, chunk in ((name, Chunk(*fields)) for name, each in lists.items() for fields in each):
            sizes[tuple(chunk.path)] = math.prod(chunk.shape)
            if chunk.length:  # of ranks that hold the same chunk, the first counts
                found.setdefault(tuple(chunk.path), {}).setdefault(tuple(chunk.offsets), (name, chunk))
        values = {path: list(chunks.values()) for path, chunks in found.items()}
        short = [path for path in sizes if sum(math.prod(c.sizes) for _, c in values.get(path, ())) != sizes[path]]
        for path in short:
            if "optimizer" not in path[0]:
                raise NoRescue(f"the ranks' shares of {path[1]} do not make up the whole")
        # A rank has dropped its bad optimizer state, so those weights begin with none.
        lost = {path[:3] for path in short}
        values = {path: chunks for path, chunks in values.items() if path[:3] not in lost}
        checkpoint_internals.write_index({**values, **_stages_joined(values)}, file)

    def load_lines(self, folder: str) -> list[str]:
        lines = [f"rescue = {folder!r}"]
        functions: set[str] = set()
        for at, model in enumerate(self._models):
            names = [each.variable or "optimizer" for each in self._optimizers_of(at)]
            fields = {**self._keys(at), "optimizer": names[0] if len(names) == 1 else f"[{', '.join(names)}]"}
            fields["model"] = model.variable or "model" + f"_{at}" * bool(at)
            if model.stage is not None:  # the same lines serve every rank
                fields.update(model="stage.submod", model_key=f"{_STAGE}{{stage.stage_index}}.model")
                fields.update(optimizer_key=f"{_STAGE}{{stage.stage_index}}.optimizer")
            if any(hasattr(weight, "ds_tensor") for weight in model.module.parameters()):
                template = _LOADING_INTO_ZERO
            elif names:
                template = _LOADING
                functions.update(("get_state_dict", "set_state_dict"))
            else:
                template = _LOADING_WEIGHTS
                functions.update(("get_model_state_dict", "set_model_state_dict"))
            text = template.format(**fields)
            if model.stage is not None:
                # The loader wants every rank of a job to have the same keys, unless each reads by itself.
                text = text.replace(f'{{"{_STAGE}', f'{{f"{_STAGE}').replace("=rescue", "=rescue, no_dist=True")
                lines += ["# for each of this rank's stages:", *text.splitlines()]
                break
            lines += text.splitlines()
        imports = [f"from torch.distributed.checkpoint.state_dict import {', '.join(sorted(functions))}"]
        return ["import torch.distributed.checkpoint as dcp", *imports * bool(functions), *lines]


def _known_as(share: Share) -> Tensor:
    return share.holder if share.view is None else share.view


def _slots(path: Path, optimizer: SavedOptimizer, shares: list[Share]) -> Iterator[tuple[Path, Any, Any]]:
    """Those that have a value for each element of the weight, and single numbers such as the count of steps."""
    saved = {id(optimizer.weights[index]): slots for index, slots in optimizer.state["state"].items()}
    for share in shares:
        held, place = internals.dense_part(shard_internals.own_part(share.holder)), share.place
        shape = None if held is None else held.shape
        if share.view is not None and isinstance(place, Span):
            shape, place = torch.Size([place.length]), place._replace(at=0)
        is_whole = isinstance(place, Block) and shape == place.shape
        for name, slot in saved.get(id(_known_as(share)), {}).items():
            if isinstance(slot, Tensor) and slot.shape == shape:
                yield (*path, share.name, name), slot, place
            elif is_whole or not isinstance(slot, Tensor) or not slot.dim():
                yield from _flattened((*path, share.name, name), slot)


def _flattened(path: Path, value: Any) -> Iterator[tuple[Path, Any, None]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened((*path, str(key)), each)
    else:
        yield path, value, None


def _stages_joined(values: dict[Path, Any]) -> dict[Path, Any]:
    """Stages that keep the whole model's names also load as that model. The index lists their chunks twice."""
    joined: dict[Path, Any] = {}
    for path, chunks in values.items():
        kind = path[0].partition(".")[2]
        if kind == "model" and (kind, *path[1:]) in joined:
            return {}
        if kind and not (path[1] == "param_groups" and path[-1] == "params"):
            joined.setdefault((kind, *path[1:]), chunks)
    return joined
