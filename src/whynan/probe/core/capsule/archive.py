"""The capsule format: a zip of JSON and raw arrays. Capsules come from strangers, so reading one checks all of it.

docs/reference/capsules.md describes the layout.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..base.files import private_file

FORMAT = 1
NAME = "capsule.zip"
MANIFEST, DIGEST = "manifest.json", "manifest.sha256"
MOST_OP_BYTES = 1 << 30
MOST_STEP_BYTES = 256 << 20
MOST_TENSOR_BYTES = 4 << 30
MOST_LIVE_BYTES = 16 << 30
MOST_OPS = 50_000
_MOST_MANIFEST_BYTES = 64 << 20
_MOST_MEMBERS = 60_000
_DEEPEST_ARGUMENT = 4
_MOST_AXES = 16
_LONGEST_TEXT = 10_000

ITEM_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4,
    "float64": 8, "complex64": 8, "complex128": 16, "uint16": 2, "uint32": 4, "uint64": 8,
}  # fmt: skip
CONSTANTS = frozenset({
    *ITEM_BYTES, "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d",
})  # fmt: skip
_ARRAY_NAME = re.compile(r"arrays/[a-z]+-\d+\.bin")
_OP_NAME = re.compile(r"aten\.\w+\.\w+|\w+", re.ASCII)
_FRAMEWORKS = ("torch", "tensorflow", "megengine", "jax")


class Unpackable(Exception):
    """Why a part of a finding cannot go into its capsule."""


class CapsuleError(Exception):
    """The message completes "The capsule ..."."""


def write(path: str, manifest: dict[str, Any], arrays: Mapping[str, bytes]) -> None:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in arrays.items()}
    text = json.dumps({"format": FORMAT, **manifest, "arrays": digests}, allow_nan=False).encode()
    with private_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED)
        archive.writestr(DIGEST, hashlib.sha256(text).hexdigest())
        for name, content in arrays.items():
            archive.writestr(name, content)


def read(path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Nothing is extracted, so no name in the archive is ever used as a path."""
    file = open(path, "rb")  # noqa: SIM115  (an error here is the caller's to report)
    try:
        with file, zipfile.ZipFile(file) as archive:
            manifest = _read_manifest(archive)
            return manifest, _read_arrays(archive, manifest)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError):  # the last, from a wild offset
        raise CapsuleError("is truncated or damaged, or is not a zip file") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, OverflowError) as error:
        raise CapsuleError(f"is malformed ({type(error).__name__}: {str(error)[:80]})") from None


def _member(archive: zipfile.ZipFile, name: str, most_bytes: int) -> bytes:
    info = archive.getinfo(name)
    _require(info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), "uses an unsupported compression")
    _require(info.file_size <= most_bytes, f"has a {name} larger than {most_bytes:,} bytes")
    with archive.open(info) as member:
        return member.read(info.file_size + 1)


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    names = archive.namelist()
    _require(len(names) <= _MOST_MEMBERS, f"has more than {_MOST_MEMBERS:,} files")
    _require(MANIFEST in names, f"has no {MANIFEST}, so it is not one of whynan's")
    text = _member(archive, MANIFEST, _MOST_MANIFEST_BYTES)
    manifest: dict[str, Any] = json.loads(text)
    _require(type(manifest["format"]) is int and manifest["format"] >= 1, "has no valid format number")
    _require(manifest["format"] <= FORMAT, f"has format {manifest['format']}, from a newer whynan; upgrade to open it")
    _require(
        _member(archive, DIGEST, 64) == hashlib.sha256(text).hexdigest().encode(), "was changed after it was saved"
    )
    _require(manifest["framework"] in _FRAMEWORKS, "is for a framework that this whynan does not support")
    _require(manifest["op"] or manifest["step"], "holds nothing to run")
    finding, environment = manifest["finding"], manifest["environment"]
    texts = [finding["cause"], finding["confidence"], finding["summary"], manifest["recorded"]["device"]]
    texts += [
        *environment["software"].values(),
        *(c[key] for c in environment["devices"] for key in ("name", "identity")),
    ]
    _require(all(type(text) is str and len(text) < _LONGEST_TEXT for text in texts), "has a malformed description")
    return manifest


def _read_arrays(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> dict[str, bytes]:
    sizes: dict[str, int] = {}
    for program, most_bytes in ((manifest["op"], MOST_OP_BYTES), (manifest["step"], MOST_STEP_BYTES)):
        if program is not None:
            _check_program(program)
            stored = [memory for memory in program["memories"] if memory["array"] is not None]
            _require(sum(map(_bytes_of, stored)) <= most_bytes, f"holds more than {most_bytes >> 20:,} MB of arrays")
            _require(all(sizes.setdefault(m["array"], _bytes_of(m)) == _bytes_of(m) for m in stored), "reuses an array")
    arrays = {}
    for name, size in sizes.items():
        _require(_ARRAY_NAME.fullmatch(name), "names a file outside its arrays")
        arrays[name] = content = _member(archive, name, size)
        intact = len(content) == size and hashlib.sha256(content).hexdigest() == manifest["arrays"][name]
        _require(intact, "was changed after it was saved")
    return arrays


def _check_program(program: dict[str, Any]) -> None:
    memories = program["memories"]
    _require(len(program["ops"]) <= MOST_OPS, f"has more than {MOST_OPS:,} ops")
    for memory in memories:
        _require(_is_count(memory["size"]) and type(memory["on_host"]) is bool, "describes an impossible array")
        _require(_bytes_of(memory) <= MOST_TENSOR_BYTES, f"has a tensor larger than {MOST_TENSOR_BYTES >> 30} GB")
    for op in program["ops"]:
        _require(_OP_NAME.fullmatch(op["name"]), "names something that is not an op")
        _require(type(op["args"]) is type(op["results"]) is list, "has an op without arguments")
        _require(all(name.isidentifier() for name in op["kwargs"]), "has an impossible argument name")
        _require(all(result is None or "memory" in result for result in op["results"]), "has an impossible result")
        for argument in (*op["args"], *op["kwargs"].values(), *op["results"]):
            _check_argument(argument, memories, _DEEPEST_ARGUMENT)
    for view in program["checked"]:
        _check_view(view, memories)


def _check_argument(argument: Any, memories: list[Any], depth: int) -> None:
    _require(depth, "nests its arguments too deeply")
    if isinstance(argument, list):
        for item in argument:
            _check_argument(item, memories, depth - 1)
    elif isinstance(argument, dict) and "memory" in argument:
        _check_view(argument, memories)
    elif isinstance(argument, dict):
        known = {"constant": CONSTANTS, "device": ("host", "device"), "number": ("nan", "inf", "-inf")}
        ((kind, value),) = argument.items()
        _require(value in known[kind], "has an argument of an unknown kind")


def _check_view(view: dict[str, Any], memories: list[Any]) -> None:
    shape, strides = view["shape"], view["strides"]
    counts = (view["memory"], view["offset"], *shape, *strides)
    _require(len(shape) == len(strides) <= _MOST_AXES and all(map(_is_count, counts)), "has an impossible tensor")
    memory = memories[view["memory"]]
    last = view["offset"] + sum((length - 1) * stride for length, stride in zip(shape, strides))
    _require(0 in shape or last < memory["size"], "has a tensor that reaches outside its array")
    fits = math.prod(shape) * ITEM_BYTES[memory["dtype"]] <= MOST_TENSOR_BYTES
    _require(fits, f"has a tensor larger than {MOST_TENSOR_BYTES >> 30} GB")


def views_in(argument: Any) -> Iterator[dict[str, Any]]:
    if isinstance(argument, list):
        for item in argument:
            yield from views_in(item)
    elif isinstance(argument, dict) and "memory" in argument:
        yield argument


def _bytes_of(memory: dict[str, Any]) -> int:
    return int(memory["size"] * ITEM_BYTES[memory["dtype"]])


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise CapsuleError(complaint)
