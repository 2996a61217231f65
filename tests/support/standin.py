"""A second PyTorch device, `npu`, for machines without a GPU. Its faults sit below the dispatcher, as real ones do.

Its tensors live in host memory. With `rounding=True` it computes differently from the CPU, and no less rightly:
16-bit ops work in float32, and float32 ops in float64. With `float64=False` it refuses that dtype, as Apple's MPS does.
Like CUDA, it gives no random state to a forked child.
"""

import functools
import os
import types

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "npu"
aten = torch.ops.aten
HOST = torch.device("cpu")
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
ALIASING = ("as_strided.default", "view.default", "_reshape_alias.default", "set_.source_Storage_storage_offset")
KEPT_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
# CUDA has one fused kernel for each of these.
FUSED = ("_foreach_norm.Scalar", "_foreach_clone.default")
ONE_STEP_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
registrations = []


def install(fault=lambda name, inputs, outputs: None, rounding=False, card="card-0", float64=True):
    """`fault` may damage `outputs`, which are host views of each kernel's floating-point results."""
    backend = types.ModuleType(f"torch.{NAME}")
    backend.is_available = backend.is_initialized = lambda: True
    backend._is_in_bad_fork = lambda: False
    backend.device_count, backend.current_device = lambda: 1, lambda: 0
    backend.synchronize = backend.manual_seed_all = lambda *_: None
    backend.get_rng_state = functools.partial(random_state, os.getpid())
    backend.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend.get_device_properties = lambda device: types.SimpleNamespace(name="Stand-in", uuid=card)
    _setup_privateuseone_for_python_backend(NAME, backend_module=backend)

    compute, copy = functools.partial(run_on_host, fault, rounding), functools.partial(transfer, fault)
    if not float64:
        compute, copy = functools.partial(without_float64, compute), functools.partial(without_float64, copy)
    fallback, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(compute, "PrivateUse1")
    for name in ALIASING:
        op = functools.reduce(getattr, name.split("."), aten)
        overrides.impl(op, functools.partial(op.redispatch, HOST_KEYS), "PrivateUse1")
    for name in KEPT_WHOLE:
        overrides.impl(name, functools.partial(compute, getattr(aten, name).default), "PrivateUse1")
    for name in (name for name in FUSED if hasattr(aten, name.partition(".")[0])):
        op = functools.reduce(getattr, name.split("."), aten)
        overrides.impl(op, functools.partial(compute, op), "PrivateUse1")
    overrides.impl("_copy_from", copy, "PrivateUse1")
    overrides.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
    overrides.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    registrations.extend([fallback, overrides])
    return torch.device(NAME, 0)


def random_state(owner, device=None):
    if os.getpid() != owner:
        raise RuntimeError("Cannot re-initialize the device in a forked subprocess.")
    return torch.get_rng_state()


def without_float64(kernel, *args, **kwargs):
    leaves = pytree.tree_leaves((args, kwargs))
    # A Python number arrives as a float64 tensor with no dimensions.
    tensors = [x for x in leaves if torch.is_tensor(x) and (x.dim() or not x.is_cpu)]
    if any(x is torch.float64 for x in leaves) or any(x.dtype is torch.float64 for x in tensors):
        raise TypeError("This device has no float64.")
    if len({x.device for x in tensors if x.is_floating_point()}) > 1 and kernel.func is not transfer:
        raise RuntimeError("Expected all tensors to be on the same device.")
    return kernel(*args, **kwargs)


def alias(shell, tensor):
    """Give `shell`, of any device, the memory and the layout of `tensor`."""
    memory = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), shell.device, memory.nbytes())
    borrowed.lender = memory
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(HOST_KEYS, shell, borrowed, *layout)


def host_view(tensor):
    if tensor.is_cpu:
        return tensor
    return (
        alias(torch.empty(0, dtype=tensor.dtype), tensor)
        if tensor.numel()
        else torch.empty(tensor.shape, dtype=tensor.dtype)
    )


def transfer(fault, source, target, non_blocking=False):
    arrived = host_view(target).copy_(host_view(source))
    if source.is_cpu and arrived.is_floating_point():
        fault("transfer", [source], [arrived])
    elif target.is_cpu:
        fault("download", [], [])
    return target


def run_on_host(fault, rounding, op, *args, **kwargs):
    leaves, shape = pytree.tree_flatten((args, kwargs))
    hosted = [host_view(x) if torch.is_tensor(x) else HOST if isinstance(x, torch.device) else x for x in leaves]
    host_args, host_kwargs = pytree.tree_unflatten(hosted, shape)
    result = op(*host_args, **host_kwargs)
    outputs = [x for x in pytree.tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
    name = op.overloadpacket.__name__
    if rounding and any(
        part in name for part in ("mm", "conv", "sum", "mean", "softmax", "layer_norm", "tanh", "gelu")
    ):
        round_differently(op, host_args, host_kwargs, outputs)
    fault(name, [x for x in pytree.tree_leaves(host_args) if torch.is_tensor(x)], outputs)

    def on_device(value):
        original = next((x for x, host in zip(leaves, hosted, strict=True) if host is value), None)
        if original is None:
            return alias(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        return original if original.shape == value.shape else alias(original, value)

    return pytree.tree_map_only(torch.Tensor, on_device, result)


def round_differently(op, args, kwargs, outputs):
    def wider(x):
        if isinstance(x, torch.dtype):
            return ONE_STEP_WIDER.get(x, x)
        return x.to(ONE_STEP_WIDER.get(x.dtype, x.dtype), copy=True) if torch.is_tensor(x) else x

    wide_args, wide_kwargs = pytree.tree_map(wider, (args, kwargs))
    exact = [
        x for x in pytree.tree_leaves(op(*wide_args, **wide_kwargs)) if torch.is_tensor(x) and x.is_floating_point()
    ]
    for output, better in zip(outputs, exact, strict=True):
        output.copy_(better)


def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    (r, z, n), (hr, hz, hn) = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    new = torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), state, (z + hz).sigmoid())
    return new, new.detach()


def lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    i, f, g, o = (from_input + from_state + input_bias + state_bias).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.detach()
