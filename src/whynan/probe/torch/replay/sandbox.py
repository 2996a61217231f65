"""Let a replay run the user's code, and leave the live run exactly as it was."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base import signals
from ...core.replay.muting import muted
from ...core.replay.object_state import ObjectState
from ..base import compat, distributed_internals, global_state, internals
from . import fake_collectives, sharding

_LONGEST_WAIT_SECONDS = 120.0
_WRAPPERS = "", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"


class World:
    """The process's modules and generators. A replay reaches some through closures, so the tape cannot list them."""

    def __init__(self, known: Iterable[nn.Module], passed: Sequence[Any], in_graph: Sequence[nn.Module] = ()) -> None:
        """`passed` holds the functions that the step called, and what it gave them apart from tensors."""
        objects = gc.get_objects()
        kinds = set(map(type, objects))
        module_kinds = {kind for kind in kinds if issubclass(kind, nn.Module)}
        generator_kinds = {kind for kind in kinds if kind.__name__ in global_state.GENERATOR_NAMES}
        self._called = {id(module): module for module in known}
        found = {id(held): held for held in objects if type(held) in module_kinds and "_modules" in vars(held)}
        self.modules: list[nn.Module] = list({**found, **self._called}.values())
        # The collector does not list PyTorch's generators, so look where they are kept too.
        kept = [value for owner in (*self.modules, sys.modules["__main__"]) for value in vars(owner).values()]
        self._generators = [held for held in objects if type(held) in generator_kinds]
        self._generators += [
            value for value in (*kept, *passed) if type(value).__name__ in global_state.GENERATOR_NAMES
        ]
        self.is_in_job = distributed_internals.is_in_job()
        self.split = sharding.SplitModel(*((list(in_graph), self.modules) if self.is_in_job else ([], [])))
        self.parameters: list[Tensor] = [
            parameter
            for module in self.modules
            for _, parameter in internals.parameters_of(module).items()
            if parameter is not None and not nn.parameter.is_lazy(parameter) and id(parameter) not in self.split.managed
        ]
        hooks = [*internals.global_module_hooks(), *(h for w in self.parameters for h in internals.gradient_hooks(w))]
        self._objects = ObjectState([*self.modules, *passed, *hooks], (nn.Module,), "torch")
        self.paths = self._name_modules()
        # Live tensors that the step writes in place, learned from the first replay that watches every op.
        self.written: list[Tensor] | None = None
        self.communicates = False
        # While a sandbox stands: the leaves that take the parameters' places, by the id of the parameter.
        self.stand_ins: dict[int, Tensor] = {}

    def _name_modules(self) -> dict[int, str]:
        children = {id(child) for module in self.modules for _, child in internals.children_of(module).items()}
        roots = [module for module in self.modules if id(module) not in children]
        used = [
            root
            for root in roots
            if next(root.parameters(), None) is not None and any(id(part) in self._called for part in root.modules())
        ]
        variables = {id(value): name for name, value in vars(sys.modules["__main__"]).items()}
        paths: dict[int, str] = {}
        for root in (*used, *roots):
            label = variables.get(id(root), type(root).__name__)
            for path, module in root.named_modules(prefix=label if len(used) > 1 else ""):
                path = ".".join(part for part in path.split(".") if part not in _WRAPPERS)
                paths.setdefault(distributed_internals.identity_across_replicas(module), path or label)
        return paths

    def called(self) -> list[nn.Module]:
        return list(self._called.values())

    def is_root(self, module: nn.Module) -> bool:
        return not any(module is child for each in self.modules for child in each.children())

    def name_of(self, module: nn.Module, attribute: str) -> str:
        return f"{self.path_of(module)}.{attribute}"

    def path_of(self, module: nn.Module) -> str:
        return self.paths.get(distributed_internals.identity_across_replicas(module), type(module).__name__)

    def _stand_apart(self, undo: contextlib.ExitStack) -> None:
        """A backward pass through the parameters themselves would call the hooks that DDP has on them."""
        fake_collectives.isolate(undo, lambda: setattr(self, "communicates", True))
        undo.callback(self.stand_ins.clear)
        for module in self._called.values():
            parameters = internals.parameters_of(module)
            held: list[tuple[str, Tensor]] = list(parameters.items()) if isinstance(parameters, dict) else []
            for name, weight in held:
                if type(weight) is nn.Parameter and weight.requires_grad and id(weight) not in self.split.managed:
                    parameters[name] = self.stand_ins.setdefault(id(weight), nn.Parameter(weight.detach()))
        if self.split.is_in_use:
            self.split.stand_in(undo)

    @contextlib.contextmanager
    def sandbox(self, leaves: list[Tensor]) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(signals.deferred())
            hold_back_other_threads(undo)
            generators = [part for held in self._generators for part in global_state.own_generator_state(held)]
            undo.callback(global_state.set_random_state, global_state.random_state_now() + generators)
            undo.enter_context(self._objects.preserved())
            for module in self.modules:
                _prepare_module(module, undo)
            for key, leaf in {id(leaf): leaf for leaf in (*self.parameters, *leaves)}.items():
                if key not in self.split.managed:
                    preserve_leaf(leaf, undo)
            if self.is_in_job:
                self._stand_apart(undo)
            for tensor in self.written or ():
                preserve_values(tensor, undo)
            undo.enter_context(muted())
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(compat.with_function_modes())
            undo.enter_context(global_state.autocast_as(()))
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            yield undo


def _prepare_module(module: nn.Module, undo: contextlib.ExitStack) -> None:
    if isinstance(module, torch.jit.ScriptModule):  # its buffers live in C++
        for name, buffer in internals.buffers_of(module).items():
            undo.callback(setattr, module, name, buffer)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        vars(module)["forward"] = partial(_forward_alone, module)  # the wrapper's own would talk to the other ranks


def hold_back_other_threads(undo: contextlib.ExitStack) -> None:
    """One that saves checkpoints must not take the weights while they are the replay's."""
    state_dict, is_over = nn.Module.state_dict, threading.Event()
    others = {each.ident for each in threading.enumerate() if type(each).__name__ != "_DummyThread"}
    others.discard(threading.get_ident())

    def wait_for_replay(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in others:
            is_over.wait(_LONGEST_WAIT_SECONDS)
        return state_dict(*args, **kwargs)

    undo.callback(is_over.set)
    undo.callback(setattr, nn.Module, "state_dict", state_dict)
    nn.Module.state_dict = wait_for_replay  # type: ignore[method-assign]


def _forward_alone(wrapper: nn.parallel.DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        args, kwargs = internals.tree_map(lambda v: v.to(device) if isinstance(v, Tensor) else v, (args, kwargs))
    return wrapper.module(*args, **kwargs)


def preserve_leaf(leaf: Tensor, undo: contextlib.ExitStack) -> None:
    if internals.node_of(leaf) is not None:
        return
    hooks = internals.post_accumulate_hooks(leaf)
    undo.callback(_restore_leaf, leaf, leaf.data, leaf.grad, hooks, dict(hooks))
    hooks.clear()  # these may step an optimizer
    leaf.grad = None


def _restore_leaf(
    leaf: Tensor, data: Tensor, grad: Tensor | None, hooks: dict[Any, Any], saved: dict[Any, Any]
) -> None:
    if internals.storage_of(leaf) is not None and internals.storage_of(leaf) != internals.storage_of(data):
        leaf.data = data
    leaf.grad = grad
    hooks.update(saved)


def preserve_values(tensor: Tensor, undo: contextlib.ExitStack) -> None:
    data = tensor.data
    undo.callback(data.copy_, data.clone())
