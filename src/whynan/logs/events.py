"""TensorBoard event files, turned into the lines that a trainer might have printed."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from whynan.base.errors import UsageError
from whynan.logs.fields import role_of

HEAD_BYTES = 64
_HEADER = struct.Struct("<QI")  # a record is its length, a checksum, the event and another checksum
_CHECKSUM_BYTES = 4
_LARGEST_EVENT = 1 << 30
_LARGEST_SCALAR_EVENT = 1 << 20
_FLOAT, _DOUBLE, _BFLOAT16, _HALF = 1, 2, 14, 19  # in TensorFlow's `DataType`
_PACKED = {_FLOAT: "<f", _DOUBLE: "<d", _HALF: "<e"}
_NOT_IN_A_NAME = re.compile(r"[^\w/]+")
_MOST_TAGS_A_LINE = 100


def is_event_file(head: bytes) -> bool:
    return b"brain.Event:" in head and b"\0" in head[:8]


def event_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    step, values = 0, dict[str, float]()
    for event in _events(stream, name):
        for value in event.summary.value:
            tag, scalar = _NOT_IN_A_NAME.sub("_", value.tag.lower())[-60:], _scalar(value)
            if scalar is None or (role_of(tag) is None and math.isfinite(scalar)):
                continue
            if values and (event.step != step or tag in values or len(values) >= _MOST_TAGS_A_LINE):
                yield _line(step, values)
                values = {}
            step, values[tag] = event.step, scalar
    if values:
        yield _line(step, values)


def _line(step: int, values: dict[str, float]) -> str:
    return f"step {step}  " + "  ".join(f"{tag}: {value:.7g}" for tag, value in values.items()) + "\n"


def _events(stream: BinaryIO, name: str) -> Iterator[Any]:
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        length = _HEADER.unpack(header)[0]
        if length > _LARGEST_EVENT:
            raise UsageError(f"{name} is a damaged TensorBoard event file: a record claims {length:,} bytes.")
        if length > _LARGEST_SCALAR_EVENT:  # an image or a graph
            for start in range(0, length, _LARGEST_SCALAR_EVENT):
                stream.read(min(_LARGEST_SCALAR_EVENT, length - start))
        elif len(content := stream.read(length)) == length:  # a running job may be half-way through the last one
            try:
                yield Event.FromString(content)
            except DecodeError:
                raise UsageError(f"{name} is a damaged TensorBoard event file.") from None
        stream.read(_CHECKSUM_BYTES)


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if len(numbers := [*tensor.float_val, *tensor.double_val]) == 1:
        return float(numbers[0])
    if len(tensor.half_val) != 1:
        return _unpacked(tensor.dtype, tensor.tensor_content)
    # TensorFlow stores the number's own 16 bits, and PyTorch those of a float32. Of a 16-bit number, these
    # fit in 16 bits only if it is 0.
    bits = tensor.half_val[0]
    if 0 <= bits < 1 << 16:
        return _unpacked(tensor.dtype, struct.pack("<H", bits))
    return _unpacked(_FLOAT, struct.pack("<i", bits))


def _unpacked(dtype: int, content: bytes) -> float | None:
    if dtype == _BFLOAT16:  # the upper half of a float32
        dtype, content = _FLOAT, bytes(2) + content
    layout = _PACKED.get(dtype)
    return float(struct.unpack(layout, content)[0]) if layout and len(content) == struct.calcsize(layout) else None
