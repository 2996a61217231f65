"""The checks of the OpenCL engine. NumPy works out the known answers in float64."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import sliding_window_view

from whynan.burn.opencl_rig import POISON, Array, Rig, mismatch_of, words_of
from whynan.probe.core.base.errors import NotRun
from whynan.probe.core.burn.schedule import MEMORY_PATTERNS, Mismatch, Setup, in_mebibytes

_SMALL_BLOCK_BYTES, _BLOCK_BYTES = 4 << 20, 64 << 20
# OpenCL does not say how much memory is free, and a driver may page rather than refuse.
_SHARE_OF_MEMORY, _SHARE_OF_HOST_MEMORY = 0.8, 0.25
# Odd, so that no two words of a block are equal, and with bits set all over.
_STEP = 0x9E3779B1
# As a share of the largest value, for the kernels that round.
_TOLERANCES = {"float16": 2.0**-8, "float32": 1e-3, "float64": 1e-9}


@dataclass(frozen=True)
class _Problem:
    inputs: list[Array]
    answer: Array
    items: tuple[int, ...]
    inner_size: int
    is_exact: bool


def _whole_numbers(largest: int, *shapes: tuple[int, ...]) -> list[Array]:
    generator = np.random.default_rng(0)
    return [generator.integers(-largest, largest + 1, shape).astype(np.float64) for shape in shapes]


def _matmul(large: bool) -> _Problem:
    side, terms = 1024 if large else 64, 128
    left, right = _whole_numbers(4, (side, terms), (terms, side))  # no sum passes 2048, so float16 is exact
    return _Problem([left, right], left @ right, (side // 4, side // 4), terms, True)


def _convolution(large: bool) -> _Problem:
    channels, side = (48, 128) if large else (8, 16)
    image, weights = _whole_numbers(2, (channels, side + 2, side + 2), (channels, channels, 3, 3))
    answer = np.einsum("cyxij,fcij->fyx", sliding_window_view(image, (3, 3), (1, 2)), weights, optimize=True)
    return _Problem([image, weights], answer, (side, side, channels), channels, True)


def _layer_norm(large: bool) -> _Problem:
    (rows,) = _whole_numbers(12, (16384 if large else 64, 128))
    answer = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    return _Problem([rows], answer, (len(rows),), 128, False)


def _attention(large: bool) -> _Problem:
    length, width = (1024, 32) if large else (32, 16)
    queries, keys, values = (each / 8 for each in _whole_numbers(12, *[(length, width)] * 3))
    weights = np.exp(queries @ keys.T / np.sqrt(width))
    return _Problem([queries, keys, values], weights @ values / weights.sum(1)[:, None], (width, length), width, False)


PROBLEMS: dict[str, Callable[[bool], _Problem]] = {
    "matmul": cache(_matmul),
    "convolution": cache(_convolution),
    "layer_norm": cache(_layer_norm),
    "attention": cache(_attention),
}


def known_answer(rig: Rig, kernel: str, dtype: str) -> Setup:
    problem = PROBLEMS[kernel](rig.is_large)
    inputs = [rig.upload(each.astype(dtype)) for each in problem.inputs]
    tolerance = 0.0 if problem.is_exact else _TOLERANCES[dtype] * float(np.abs(problem.answer).max())

    def attempt() -> Mismatch | None:
        output = rig.allocate(problem.answer.size * np.dtype(dtype).itemsize)
        rig.launch(kernel, problem.items, output, *inputs, problem.inner_size, dtype=dtype)
        return mismatch_of(rig.download(output, dtype), problem.answer, tolerance)

    return Setup("x".join(map(str, problem.inputs[0].shape)), attempt)


@cache
def _load_problem(side: int) -> list[Array]:
    left, right = _whole_numbers(63, (side, side), (side, side))  # no sum passes 2**24, so float32 is exact
    return [each.astype(np.float32) for each in (left, right, left @ right)]


def load(rig: Rig) -> Setup:
    # Small enough for one launch to end before a display's watchdog stops it.
    side = 2048 if rig.is_large else 128
    arrays = _load_problem(side)
    left, right, expected = map(rig.upload, arrays)
    product = rig.allocate(expected.size)

    def attempt() -> Mismatch | None:
        rig.write_words(product, POISON)
        rig.launch("matmul", (side // 4, side // 4), product, left, right, side)
        return rig.check("compare", product, (expected,), lambda: arrays[2])

    return Setup(f"{side}x{side}", attempt)


def _block_bytes(rig: Rig) -> int:
    return _BLOCK_BYTES if rig.is_large else _SMALL_BLOCK_BYTES


def patterns(rig: Rig) -> Setup:
    share = _SHARE_OF_HOST_MEMORY if rig.device.host_unified_memory else _SHARE_OF_MEMORY
    wanted = 4 if rig.is_cpu else int(rig.device.global_mem_size * share) // _block_bytes(rig)
    blocks: list[cl.Buffer] = []
    with contextlib.suppress(cl.MemoryError):
        while len(blocks) <= wanted:
            blocks.append(rig.allocate(_block_bytes(rig)))
    del blocks[-1:]  # room for the comparison
    if not blocks:
        raise NotRun("out of memory")

    def attempt() -> Mismatch | None:
        for word, step in (*((word, 0) for word in MEMORY_PATTERNS), (0, _STEP), (POISON, _STEP)):
            # Words that differ from block to block show a write that lands at another address.
            keyed = [(block, word ^ number if step else word) for number, block in enumerate(blocks)]
            for block, key in keyed:
                rig.write_words(block, key, step)
            for block, key in keyed:
                if mismatch := rig.check_words(block, key, step):
                    return mismatch
        return None

    return Setup(in_mebibytes(len(blocks) * _block_bytes(rig)), attempt)


def copy_from_host(rig: Rig) -> Setup:
    sent = words_of(_block_bytes(rig) // 4, 0, _STEP)

    def attempt() -> Mismatch | None:
        arrived = rig.allocate(sent.nbytes)
        cl.enqueue_copy(rig.queue, arrived, sent)
        return rig.check_words(arrived, 0, _STEP)

    return Setup(in_mebibytes(sent.nbytes), attempt)


def copy_to_host(rig: Rig) -> Setup:
    sent = rig.allocate(_block_bytes(rig))
    rig.write_words(sent, 0, _STEP)
    expected = words_of(sent.size // 4, 0, _STEP)
    return Setup(in_mebibytes(sent.size), lambda: mismatch_of(rig.download(sent, "uint32"), expected))


def copy_between(source: cl.Device, target: cl.Device) -> Setup:
    if source.platform != target.platform:
        raise NotRun("OpenCL cannot copy between two platforms")
    sender, receiver = Rig.of(source, target), Rig.of(target, source)
    size = _block_bytes(sender)

    def attempt() -> Mismatch | None:
        sent, arrived = sender.allocate(size), receiver.allocate(size)
        sender.write_words(sent, 0, _STEP)
        sender.queue.finish()
        cl.enqueue_copy(receiver.queue, arrived, sent)
        return receiver.check_words(arrived, 0, _STEP)

    return Setup(in_mebibytes(size), attempt)
