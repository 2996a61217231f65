"""What differs between PyTorch 2.0 and the newest release. Each choice is made once, by what the release has."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, Callable, NamedTuple, TypeVar

import torch
import torch.mps  # 2.0 does not import it itself
from torch import Tensor
from torch.nn import functional
from torch.utils import _device, _pytree

from ...core.base.patcher import Patcher
from ...core.replay.results import Switch
from . import legacy

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


is_compiling: Callable[[], bool] = _find("compiler.is_compiling") or _find("_utils.is_compiling")
GradScaler = _find("amp.GradScaler") or _find("cuda.amp.GradScaler")
tree_leaves: Callable[[Any], list[Any]] = getattr(_pytree, "tree_leaves", lambda tree: _pytree.tree_flatten(tree)[0])
swaps_tensors: Callable[[], bool] = _find("__future__.get_swap_module_params_on_conversion") or bool
# Until it learnt to sink to the bottom of the stack of modes, the default device left by popping whatever was on top.
DEFAULT_DEVICE_IS_LOWEST = hasattr(_device, "_pop_mode")


# Guards


def _as_context_manager(guard: Any) -> Any:
    """In 2.0, a guard holds from its construction until it is freed."""

    class Holding:
        def __enter__(self) -> None:
            self._guard = guard()

        def __exit__(self, *error: Any) -> None:
            del self._guard

    return guard if hasattr(guard, "__enter__") else Holding


with_function_modes = _as_context_manager(_C._EnableTorchFunction)
no_autocast = _as_context_manager(_C._DisableAutocast)
# Unlike `no_grad`, it skips autograd's kernels.
no_autograd = _as_context_manager(_C._AutoDispatchBelowAutograd)


# Autograd

_ENGINE: Any = torch.autograd.Variable._execution_engine


def _run_engine(*args: Any, **kwargs: Any) -> Any:
    return _ENGINE.run_backward(*args, **kwargs)


run_backward: Callable[..., Any] = _find("autograd._engine_run_backward") or _run_engine
ENGINE_CODE: CodeType = run_backward.__code__


class DirectRoots(tuple):  # type: ignore[type-arg]
    """Of a pass that was handed straight to the engine. Megatron does so once it has freed their values."""


def backward_patch_point(patcher: Patcher) -> tuple[Any, str]:
    """The owner and the name of the function that every backward pass goes through."""
    # Before 2.3 the engine is called directly, and there is no such function.
    owner = SimpleNamespace(_engine_run_backward=_run_engine) if run_backward is _run_engine else torch.autograd

    def run_directly(
        tensors: Any, grad_tensors: Any, keep_graph: Any, create_graph: Any, inputs: Any = (), *rest: Any, **flags: Any
    ) -> Any:
        flags.update(zip(("allow_unreachable", "accumulate_grad"), rest))
        is_foreign = type(tensors) is tuple and sys._getframe(1).f_globals is not vars(torch.autograd)
        roots = DirectRoots(tensors) if is_foreign else tensors
        return owner._engine_run_backward(roots, grad_tensors, keep_graph, create_graph, inputs, **flags)

    def choose(engine: Any) -> Any:
        """A pass that has been through that function is not seen twice, and gets no further frame."""
        return _ENGINE.run_backward if sys._getframe(1).f_code is ENGINE_CODE else run_directly

    never_compile(run_directly)
    never_compile(choose)
    # The engine takes no attributes, and the compiler knows it by its class. All its objects share one native engine.
    kind = type(type(_ENGINE).__name__, (type(_ENGINE),), {"run_backward": property(choose)})
    patcher.replace(torch.autograd.Variable, "_execution_engine", kind())
    return owner, "_engine_run_backward"


def unbound_apply() -> Callable[..., Any]:
    """`Function.apply` as a function that takes the class first. From 2.14 it is written in C++, and is one already."""
    method: Callable[..., Any] = vars(torch.autograd.Function)["apply"]
    return getattr(method, "__func__", method)


class _NativeApply:
    """A C++ method has no `__func__` for cloudpickle to name, so this is sent as a look-up in the class."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply, self.__name__ = apply, "apply"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._apply(*args, **kwargs)

    def __reduce__(self) -> Any:
        return inspect.getattr_static, (torch.autograd.Function, "apply")


def picklable_apply(apply: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        return apply
    never_compile(_NativeApply.__call__)
    return _NativeApply(apply)


def _number_of_new_node() -> int:
    return legacy.read_node_number(_C._functions.UndefinedGrad())


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
next_node_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr")
# How many numbers it uses up to ask for the next.
NODES_MADE_BY_ASKING = 0
if next_node_number is None or not hasattr(_C._FunctionBase, "_sequence_nr"):
    node_number, next_node_number, NODES_MADE_BY_ASKING = legacy.read_node_number, _number_of_new_node, 1
    if next_node_number() + 1 != next_node_number():
        raise RuntimeError("this build of PyTorch does not keep its autograd nodes' numbers where 2.0 does")


# The compiler

_HAS_STANCES = _find("compiler.set_stance") is not None
HOW_TO_LEAVE_UNCOMPILED = 'torch.compiler.set_stance("force_eager")' if _HAS_STANCES else "TORCHDYNAMO_DISABLE=1"
# Older compilers take the outermost wrapper off each optimizer's `step`, which they expect to be the profiler's.
COMPILER_MAY_UNWRAP_STEP = not _HAS_STANCES
_set_frame_callback = _FRAMES.set_eval_frame


def never_compile(function: Callable[..., Any]) -> None:
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        _skip_frames(function, callees=_FRAMES._FrameAction.DEFAULT)
    else:
        _FRAMES.skip_code(function.__code__)


def hidden_from_compiler(function: Function) -> Function:
    """Neither it nor what it calls is compiled. `torch.compiler.disable` would import the compiler, in seconds."""
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        _skip_frames(function, callees=_FRAMES._FrameAction.SKIP)
        return function

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        callback = _set_frame_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_frame_callback(callback)

    never_compile(hidden)
    return hidden  # type: ignore[return-value]


def _skip_frames(function: Callable[..., Any], callees: Any) -> None:
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, callees))


_FAKE_MODE = _find("_C._TorchDispatchModeKey.FAKE")


def tensors_are_fake(operands: Any) -> bool:
    """Even uncompiled, FlexAttention works out its derivative on tensors that have no values."""
    is_faking = _FAKE_MODE is not None and _C._get_dispatch_mode(_FAKE_MODE) is not None
    return is_faking or any(type(leaf).__name__ == "FakeTensor" for leaf in tree_leaves(operands))


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled code that meets a dispatch mode outside this stays eager for good."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager") if _HAS_STANCES else _without_frame_callback()


@contextlib.contextmanager
def _without_frame_callback() -> Iterator[None]:
    """Each call of compiled code sets the callback that swaps its frames, so make that set none."""
    modules: tuple[Any, ...] = (_FRAMES, sys.modules["torch._dynamo.eval_frame"])
    owners = [each for each in modules if hasattr(each, "set_eval_frame")]
    with contextlib.ExitStack() as undo:
        for owner in owners:
            undo.callback(setattr, owner, "set_eval_frame", owner.set_eval_frame)
            owner.set_eval_frame = lambda callback: _set_frame_callback(None)
        yield


# Autocast


class AutocastSwitch(NamedTuple):
    is_enabled: Callable[[], bool]
    dtype: Callable[[], torch.dtype]
    set_enabled: Callable[[bool], None]
    set_dtype: Callable[[torch.dtype], None]


_AUTOCAST_NAMES = (
    "is_autocast{}_enabled",
    "get_autocast{}_dtype",
    "set_autocast{}_enabled",
    "set_autocast{}_dtype",
)


def autocast_switch(kind: str) -> AutocastSwitch | None:
    """None for a type of device that has no autocast."""
    if hasattr(torch, "get_autocast_dtype"):
        functions = (functools.partial(getattr(torch, name.format("")), kind) for name in _AUTOCAST_NAMES)
        return AutocastSwitch(*functions) if torch.amp.is_autocast_available(kind) else None
    # Before 2.4, each type has functions of its own, in `torch` or in its backend's module.
    if kind == "cuda":
        return AutocastSwitch(*(_find(name.format("_gpu" * ("dtype" in name))) for name in _AUTOCAST_NAMES))
    for module, infix in (("", f"_{kind}"), (f"{kind}.", f"_{kind}"), (f"{kind}.", "")):
        found = [_find(module + name.format(infix)) for name in _AUTOCAST_NAMES]
        if all(found):
            return AutocastSwitch(*found)
    return None


# Ops and kernels

_NORMS_TAKE_DTYPE = any(each.name == "dtype" for each in torch.ops.aten._foreach_norm.Scalar._schema.arguments)


def norms_of(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    if dtype is None:
        return torch._foreach_norm(list(tensors), 2)
    if _NORMS_TAKE_DTYPE:
        return torch._foreach_norm(list(tensors), 2, dtype=dtype)
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def copies_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """With one kernel launch, if they are of one dtype and device."""
    if hasattr(torch, "_foreach_clone"):
        return torch._foreach_clone(tensors)
    if tensors[0].dtype in (torch.float32, torch.float64, torch.int64):
        return torch._foreach_mul(tensors, 1)
    return [tensor.clone() for tensor in tensors]


def bounds_of(tensor: Tensor) -> tuple[float, float]:
    try:
        low, high = torch.aminmax(tensor)
    except RuntimeError:  # older releases have no such kernel for 16 bits
        low, high = tensor.min(), tensor.max()
    return float(low), float(high)


def replace_kernel(op: Any, device_type: str, kernel: Callable[..., Any]) -> tuple[Callable[..., Any] | None, Any]:
    """Both kernels take the dispatch keys first. The new one holds for as long as the second result is kept.

    A release without `get_kernel` cannot hand over the original, so there the new one must serve every call.
    """
    key = getattr(_C, "_dispatch_key_for_device", str.upper)(device_type)
    library = torch.library.Library(op.namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not hasattr(torch.library, "get_kernel"):
            library.impl(op, functools.partial(kernel, None), key)
            return None, library
        original = torch.library.get_kernel(op, key)
        library.impl(op, kernel, key, with_keyset=True, allow_override=True)
    return original.call_boxed, library


_ATTENTION_BACKENDS = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}
_ATTENTION_FLAGS = {"flash": "enable_flash", "efficient": "enable_mem_efficient", "math": "enable_math"}


def attention_switches() -> dict[str, Switch]:
    """Each leaves attention one backend."""
    switches = {}
    try:
        from torch.nn.attention import SDPBackend, sdpa_kernel
    except ImportError:
        for label, chosen in _ATTENTION_FLAGS.items():
            flags = {flag: flag == chosen for flag in _ATTENTION_FLAGS.values()}
            code = f"with torch.backends.cuda.sdp_kernel({', '.join(f'{k}={v}' for k, v in flags.items())}): ..."
            switches[label] = Switch(code, functools.partial(torch.backends.cuda.sdp_kernel, **flags))
        return switches
    for label, backend in _ATTENTION_BACKENDS.items():
        if hasattr(SDPBackend, backend):
            code = f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{backend}): ..."
            switches[label] = Switch(code, functools.partial(sdpa_kernel, getattr(SDPBackend, backend)))
    return switches


_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def call_with_mode_inside(mode: Any, func: FunctionType, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function of `torch.nn.functional` so that `mode` sees the calls that it makes, and not itself again."""
    if hasattr(torch.overrides, "redispatch_function"):
        with mode:
            return torch.overrides.redispatch_function(func, types, args, kwargs)
    if func.__globals__ is not vars(functional) or any(kind is not Tensor for kind in types):
        return func(*args, **kwargs)
    # A copy of the function, to which nothing seems to be overridden.
    names = {**func.__globals__, **dict.fromkeys(_OVERRIDE_TESTS, lambda *values: False)}
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    with mode:
        return copy(*args, **kwargs)


def load_lazily(path: str) -> Any:
    """Where the release can, the file is mapped, and takes no memory of its own."""
    options: dict[str, Any] = {"mmap": True} if "mmap" in inspect.signature(torch.serialization.load).parameters else {}
    return torch.serialization.load(path, "cpu", weights_only=True, **options)


def built_for() -> list[str]:
    """The type of accelerator that this build can use here, if it is new enough to say."""
    is_known = hasattr(torch, "accelerator") and torch.accelerator.is_available()
    accelerator = torch.accelerator.current_accelerator() if is_known else None
    return [accelerator.type] if accelerator else []
