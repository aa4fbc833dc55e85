"""A checkpoint's tensors, described without being read."""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._core import Error
from .._tensor import Tensor

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_PIECE_ELEMENTS = 1 << 22


class Entry(NamedTuple):
    like: Array | Tensor  # Has the value's shapes and types, but perhaps not its bytes.
    # The value in parts along its first axis. Only a plain array comes in more than one.
    pieces: Callable[[], Iterable[Any]]
    file: Path = Path()
    layout: str = ""

    @classmethod
    def of(cls, value: Array | Tensor, file: Path = Path(), layout: str = "") -> "Entry":
        return cls(value, lambda: [value], file, layout)

    def read(self) -> Any:
        pieces = list(self.pieces())
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def hollow(shape: tuple[int, ...], dtype: Any) -> Array:
    """An array that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


def row_slices(shape: tuple[int, ...], multiple: int = 1) -> Iterator[slice]:
    """Cuts the first axis into parts that take little memory."""
    row = max(int(np.prod(shape[1:])), 1)
    step = max(_PIECE_ELEMENTS // (row * multiple), 1) * multiple
    return (slice(at, min(at + step, shape[0])) for at in range(0, max(shape[0], 1), step))


def fault(file: Path, tensor: str, problem: str) -> Error:
    return Error(f"{file}: tensor {tensor!r} {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} is there twice")
        result[key] = value
    return result


def json_object(text: bytes | str, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"{what} holds a {type(value).__name__}; expected a JSON object")
    return value


class Mappings:
    """Maps files. Arrays that view them keep them open."""

    def __init__(self, is_writable: bool) -> None:
        self._is_writable = is_writable  # Writes stay in the process.
        self._maps: list[mmap.mmap] = []

    def open(self, file: Path) -> Array:
        """The file's bytes."""
        if not file.is_file():
            raise Error(f"{file}: there is no such file")
        with file.open("rb") as stream:
            if os.fstat(stream.fileno()).st_size < 8:
                raise Error(f"{file}: it is too short to be a checkpoint")
            access = mmap.PROT_READ | (mmap.PROT_WRITE if self._is_writable else 0)
            mapped = mmap.mmap(stream.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE, access)
        self._maps.append(mapped)
        return np.frombuffer(mapped, np.uint8)

    def release_pages(self) -> None:
        """Only for files that are not writable, whose pages can be read again."""
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)


def bytes_of(whole: Array, begin: int, size: int, file: Path, tensor: str) -> Array:
    if begin + size > len(whole):
        ending = f"ends at byte {begin + size}, but the file has {len(whole)}: it is truncated"
        raise fault(file, tensor, ending)
    return whole[begin : begin + size]
