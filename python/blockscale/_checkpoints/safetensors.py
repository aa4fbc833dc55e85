"""The safetensors format. Its own package copies what it reads into NumPy, has no 8-bit floats
there, and needs all tensors in memory to write them."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from .._arrays import Array
from .._core import Error
from .entries import bytes_of, fault, json_object, row_slices

_MOST_HEADER_BYTES = 100_000_000
_MOST_AXES = 32
_ALIGNMENT = 64
METADATA = "__metadata__"

DTYPES = {
    "BOOL": "bool",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_TYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


class Stored(NamedTuple):
    array: Array  # F4 is given as bytes, two elements to each.
    type: str
    file: Path

    def __str__(self) -> str:
        return f"{self.type} {list(self.array.shape)}"


def _are_counts(values: Any) -> TypeGuard[list[int]]:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 1 << 48 for n in values)


def _view(whole: Array, start: int, file: Path, name: str, info: Any) -> Stored:
    keys = ("dtype", "shape", "data_offsets")
    kind, shape, offsets = map((info if isinstance(info, dict) else {}).get, keys)
    if not _are_counts(shape) or not _are_counts(offsets):
        raise fault(file, name, "lacks a valid shape or data_offsets")
    if len(offsets) != 2 or len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >= 1 << 48:
        raise fault(file, name, f"has shape {shape[:_MOST_AXES]} at {offsets[:3]}, which cannot be")
    if kind == "F4" and shape and shape[-1] % 2 == 0:
        shape, dtype = [*shape[:-1], shape[-1] // 2], np.dtype(np.uint8)
    elif isinstance(kind, str) and kind in DTYPES:
        dtype = np.dtype(DTYPES[kind])
    else:
        raise fault(file, name, f"has type {kind!r}; expected one of {', '.join(DTYPES)}")
    size = math.prod(shape) * dtype.itemsize
    if offsets[1] - offsets[0] != size:
        raise fault(file, name, f"has {offsets[1] - offsets[0]} bytes; its shape needs {size}")
    data = bytes_of(whole, start + offsets[0], size, file, name)
    return Stored(data.view(dtype).reshape(shape), kind, file)


def read(whole: Array, file: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors, in the order of their bytes, and the metadata."""
    length = int.from_bytes(whole[:8], "little")
    if length > _MOST_HEADER_BYTES:
        is_pointer = bytes(whole[:23]) == b"version https://git-lfs"
        kind = "a Git LFS pointer to a file" if is_pointer else "neither safetensors nor GGUF"
        raise Error(f"{file}: it is {kind}")
    start = 8 + length
    if start > len(whole):
        raise Error(f"{file}: it is truncated within its header of {length} bytes")
    header = json_object(bytes(whole[8:start]), f"{file}: the header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(type(text) is str for text in metadata.values()):
        raise Error(f"{file}: its metadata is not a table of strings")
    tensors = {name: _view(whole, start, file, name, info) for name, info in header.items()}
    order, end = sorted(header, key=lambda name: header[name]["data_offsets"]), 0
    for name in order:
        begin, last = header[name]["data_offsets"]
        if begin != end:
            raise fault(file, name, f"starts at {begin}, but the one before it ends at {end}")
        end = last
    if start + end != len(whole):
        raise Error(f"{file}: it has {len(whole) - start - end} bytes after its last tensor")
    return {name: tensors[name] for name in order}, metadata


class Writer:
    """Takes tensors' rows in any order of tensors, and the header last."""

    def __init__(
        self, descriptor: int, likes: Mapping[str, Array], metadata: dict[str, str]
    ) -> None:
        """The metadata may change until finish(), but not its length."""
        self._descriptor = descriptor
        self._header: dict[str, Any] = {}
        end = 0
        # Sizes that keep more alignment come first, since the format allows no gaps.
        for name in sorted(likes, key=lambda name: -math.gcd(likes[name].nbytes, _ALIGNMENT)):
            like = likes[name]
            offsets = [end, end := end + like.nbytes]
            self._header[name] = {
                "dtype": _TYPE_NAMES[like.dtype],
                "shape": like.shape,
                "data_offsets": offsets,
            }
        self._start = -(-(8 + len(self._text(metadata))) // _ALIGNMENT) * _ALIGNMENT
        if self._start > _MOST_HEADER_BYTES:
            raise Error(f"the header would have {self._start} bytes; safetensors allows 100 MB")
        self._next = {name: info["data_offsets"][0] for name, info in self._header.items()}

    def _text(self, metadata: dict[str, str]) -> bytes:
        return json.dumps({METADATA: metadata, **self._header}, separators=(",", ":")).encode()

    def _write(self, data: Any, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._descriptor, rest, offset + len(data) - len(rest)) :]

    def append(self, name: str, rows: Array) -> None:
        rows = np.atleast_1d(rows)
        for part in row_slices(rows.shape):
            data = np.ascontiguousarray(rows[part]).reshape(-1).view(np.uint8)
            self._write(data, self._start + self._next[name])
            self._next[name] += len(data)

    def finish(self, metadata: dict[str, str]) -> None:
        text, length = self._text(metadata), self._start - 8
        ends = {name: info["data_offsets"][1] for name, info in self._header.items()}
        if len(text) > length or self._next != ends:
            raise RuntimeError("what was written is not what the header describes")
        self._write(length.to_bytes(8, "little") + text.ljust(length), 0)
