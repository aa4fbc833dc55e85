"""The GGUF format. The gguf package knows the types, but its reader keeps several arrays for each
word of a vocabulary, so the header is walked here."""

import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._core import Error
from .._tensor import Tensor
from .entries import Entry, bytes_of, fault, hollow, row_slices
from .safetensors import DTYPES

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class _Header:
    """Raises struct.error past the file's end."""

    def __init__(self, whole: Array) -> None:
        self._bytes = memoryview(whole)
        self.at = len(MAGIC)

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + codes, self._bytes, self.at)
        self.at += struct.calcsize("<" + codes)
        return values

    def skip(self, count: int) -> None:
        self.at += count
        if self.at > len(self._bytes):
            raise struct.error

    def text(self) -> str:
        (length,) = self.numbers("Q")
        self.skip(length)
        return str(self._bytes[self.at - length : self.at], "utf-8")

    def value(self, kind: int) -> Any:
        """None for a string or an array."""
        if kind == _STRING:
            return self.skip(*self.numbers("Q"))
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS:
            return self.skip(count * struct.calcsize("<" + _NUMBERS[kind]))
        for _ in range(count):
            self.value(kind)
        return None

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self.text(), self.numbers("I")
        if rank > 4:
            raise ValueError(f"tensor {name!r} has {rank} axes")
        shape = self.numbers(f"{rank}Q")[::-1]
        kind, offset = self.numbers("IQ")
        return name, shape, kind, offset


def _mxfp4(blocks: Array) -> tuple[Array, Array]:
    """A block is its scale, then 16 bytes of which byte j has elements j and j + 16."""
    pairs = np.empty((len(blocks), 2, 8), np.uint8)
    for rows in row_slices((len(blocks), 256)):
        words = np.ascontiguousarray(blocks[rows, 1:]).view("<u2")
        for half, nibbles in enumerate((words & 0x0F0F, words >> 4 & 0x0F0F)):
            pairs[rows, half] = nibbles | nibbles >> 4
    if (scales := blocks[:, 0].copy()).max(initial=0) == 255:
        raise ValueError("has a scale byte of 255, which is 2^128 to ggml and NaN to others")
    return pairs, scales


def _q8_0(blocks: Array) -> tuple[Array, Array]:
    """A block is an FP16 scale and 32 integers. MXINT8's are 64 times smaller."""
    return blocks[:, 2:].copy(), blocks[:, :2].copy().view("<f2").astype(np.float32) * 64


_AS_TENSORS: dict[str, tuple[str, int, type, Callable[[Array], tuple[Array, Array]]]] = {
    "MXFP4": ("mxfp4", 16, np.uint8, _mxfp4),
    "Q8_0": ("mxint8", 32, np.float32, _q8_0),
}


def _entry(
    whole: Array, file: Path, name: str, shape: tuple[int, ...], code: int, at: int
) -> Entry:
    import gguf

    if code not in gguf.GGML_QUANT_SIZES:
        raise fault(file, name, f"has type {code}, which the gguf package does not know")
    kind = gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if (shape or (1,))[-1] % block or 0 in shape:
        raise fault(file, name, f"has shape {shape}; expected whole blocks of {kind.name}")
    data = bytes_of(whole, at, math.prod(shape) // block * block_bytes, file, name)
    layout = f"GGUF {kind.name}"
    if kind.name in DTYPES:
        return Entry.of(data.view(DTYPES[kind.name]).reshape(shape), file)

    def split() -> Iterator[Tensor]:
        try:
            codes, scales = split_blocks(data.reshape(-1, block_bytes))
        except ValueError as error:
            raise fault(file, name, str(error)) from None
        yield Tensor(codes.reshape(*shape[:-1], -1), scales.reshape(*shape[:-1], -1), form)

    def widened() -> Iterator[Array]:
        rows = data.reshape(*shape[:-1], -1)
        try:
            for part in row_slices(shape) if len(shape) > 1 else [slice(None)]:
                yield gguf.dequantize(rows[part], kind)
        except NotImplementedError:
            raise fault(file, name, f"has type {kind.name}, which gguf cannot decode") from None

    if kind.name not in _AS_TENSORS:
        return Entry(hollow(shape, np.float32), widened, file, layout)
    form, code_bytes, scale_type, split_blocks = _AS_TENSORS[kind.name]
    count = shape[-1] // block
    codes = hollow((*shape[:-1], count * code_bytes), np.uint8)
    return Entry(Tensor(codes, hollow((*shape[:-1], count), scale_type), form), split, file, layout)


def read(whole: Array, file: Path) -> tuple[dict[str, Entry], int]:
    """The tensors, and how many files the model is split into."""
    header = _Header(whole)
    try:
        version, tensor_count, field_count = header.numbers("IQQ")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}; expected 2 or 3, little-endian")
        fields = {header.text(): header.value(*header.numbers("I")) for _ in range(field_count)}
        tensors = [header.tensor() for _ in range(tensor_count)]
    except struct.error:
        raise Error(f"{file}: it is truncated within its header") from None
    except (ValueError, KeyError, RecursionError) as error:
        raise Error(f"{file}: its header is damaged at byte {header.at}: {error}") from None
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise Error(f"{file}: general.alignment is {alignment!r}; expected a positive integer")
    start = -(-header.at // alignment) * alignment
    entries = {}
    for name, shape, code, offset in tensors:
        if name in entries or offset % alignment:
            raise fault(file, name, "is there twice" if name in entries else "is not aligned")
        entries[name] = _entry(whole, file, name, shape, code, start + offset)
    return entries, fields.get("split.count") or 1
