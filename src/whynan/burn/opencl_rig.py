"""One OpenCL device with its queue and the burn kernels."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from whynan.probe.core.base.errors import NotRun
from whynan.probe.core.burn.schedule import Mismatch, as_word

Array = NDArray[Any]
# All bits set is NaN in every float dtype.
POISON = 0xFFFFFFFF


def mismatch_of(actual: Array, expected: Array, tolerance: float = 0.0) -> Mismatch | None:
    """NaN is never within the tolerance."""
    actual, expected = actual.ravel(), expected.ravel()
    wrong = ~(np.abs(actual - expected) <= tolerance) if tolerance else actual != expected
    if not wrong.any():
        return None
    index = int(wrong.argmax())
    show: Callable[[Any], str] = repr if actual.dtype.kind == "f" else as_word
    return Mismatch(int(wrong.sum()), wrong.size, index, show(actual[index].item()), show(expected[index].item()))


def words_of(count: int, key: int, step: int) -> Array:
    """What the kernel `write_words` writes."""
    return np.uint32(key) ^ np.arange(count, dtype=np.uint32) * np.uint32(step)


class Rig:
    def __init__(self, device: cl.Device, context: cl.Context) -> None:
        self.device, self.context = device, context
        self.queue = cl.CommandQueue(context, device)
        self.is_cpu = bool(device.type & cl.device_type.CPU)
        self.is_large = not self.is_cpu and device.global_mem_size >= 1 << 30
        self._kernels: dict[str, dict[str, cl.Kernel]] = {}

    @staticmethod
    @cache
    def of(device: cl.Device, *peers: cl.Device) -> "Rig":
        return Rig(device, _context_of(frozenset((device, *peers))))

    def launch(self, name: str, items: tuple[int, ...], *arguments: Any, dtype: str = "float32") -> None:
        if dtype not in self._kernels:
            if dtype == "float64" and "cl_khr_fp64" not in self.device.extensions:
                raise NotRun("the device has no float64")
            source = files("whynan.burn").joinpath("kernels.cl").read_text(encoding="utf-8")
            try:
                program = cl.Program(self.context, source).build([f"-D{dtype.upper()}"])
            except cl.RuntimeError as error:
                # pyopencl puts the compiler's log after the device's name.
                reason = str(error).partition(">:\n")[2].strip().partition("\n")[0]
                raise NotRun(f"the driver could not compile the kernels: {reason[:150]}") from None
            self._kernels[dtype] = {kernel.function_name: kernel for kernel in program.all_kernels()}
        scalars = (np.uint32(each) if isinstance(each, int) else each for each in arguments)
        self._kernels[dtype][name](self.queue, items, None, *scalars)

    def allocate(self, size: int) -> cl.Buffer:
        """Drivers find the memory at first use, so it is used at once."""
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        self.write_words(buffer, POISON)
        self.queue.finish()
        return buffer

    def upload(self, array: Array) -> cl.Buffer:
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, array.nbytes)
        cl.enqueue_copy(self.queue, buffer, np.ascontiguousarray(array))
        return buffer

    def download(self, buffer: cl.Buffer, dtype: str) -> Array:
        array = np.full(buffer.size // 4, POISON, np.uint32).view(dtype)
        cl.enqueue_copy(self.queue, array, buffer)
        return array

    def write_words(self, buffer: cl.Buffer, key: int, step: int = 0) -> None:
        self.launch("write_words", (buffer.size // 4,), buffer, key, step)

    def check_words(self, buffer: cl.Buffer, key: int, step: int) -> Mismatch | None:
        return self.check("check_words", buffer, (key, step), lambda: words_of(buffer.size // 4, key, step))

    def check(
        self, kernel: str, buffer: cl.Buffer, arguments: tuple[Any, ...], answer: Callable[[], Array]
    ) -> Mismatch | None:
        """The device compares, and the result is fetched only if it objects."""
        differs = self.upload(np.zeros(1, np.uint32))
        self.launch(kernel, (buffer.size // 4,), buffer, *arguments, differs)
        if not self.download(differs, "uint32")[0]:
            return None
        expected = answer()
        return mismatch_of(self.download(buffer, expected.dtype.name), expected) or Mismatch.fleeting(expected.size)


@cache
def _context_of(devices: frozenset[cl.Device]) -> cl.Context:
    return cl.Context(list(devices))
