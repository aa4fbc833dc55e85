"""From entries to a safetensors file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._arrays import NUMPY, Array, kind_of
from .._checks import path_of, refusal
from .._core import Error
from .._tensor import Tensor
from . import compressed_tensors, extension, safetensors
from .entries import Entry, Mappings, hollow
from .layouts import recognise, weight_name
from .model_config import ModelConfig
from .replacing import staged


def _parts_of(name: str, value: Array | Tensor, like: Array | Tensor) -> dict[str, Array]:
    if not isinstance(like, Tensor):
        return {name: value}
    layout = compressed_tensors if compressed_tensors.can_hold(like) else extension
    return {name + suffix: part for suffix, part in layout.parts_of(value).items()}


def _plan_parts(entries: Mapping[str, Entry]) -> dict[str, Array]:
    likes: dict[str, Array] = {}
    for name, entry in entries.items():
        if isinstance(entry.like, Tensor) and weight_name(name) != name:
            raise refusal("a Tensor's name", name, "'<layer>.weight'")
        for key, part in _parts_of(name, entry.like, entry.like).items():
            if key in likes or (key != name and key in entries):
                raise Error(f"{key!r} would be stored twice, once as part of a Tensor")
            likes[key] = part
    return likes


def write(
    file: Path,
    entries: Mapping[str, Entry],
    metadata: Mapping[str, str],
    after_each: Callable[[str], object] = str,
) -> dict[str, int]:
    """Into a new file, an entry at a time. Returns the bytes of each array in it."""
    likes = _plan_parts(entries)
    factors = {
        name: entry.like.global_scale
        for name, entry in entries.items()
        if isinstance(entry.like, Tensor)
        and compressed_tensors.can_hold(entry.like)
        and entry.like.global_scale is not None
    }

    def all_metadata() -> dict[str, str]:
        ours = {compressed_tensors.METADATA_KEY: compressed_tensors.metadata_for(factors)}
        return {"format": "pt", **metadata, **ours}

    with file.open("xb", buffering=0) as stream:
        writer = safetensors.Writer(stream.fileno(), likes, all_metadata())
        for name, entry in entries.items():
            for piece in entry.pieces():
                for key, part in _parts_of(name, piece, entry.like).items():
                    writer.append(key, part)
                if name in factors:
                    factors[name] = piece.global_scale
                piece = part = None
            after_each(name)
        writer.finish(all_metadata())
    return {key: like.nbytes for key, like in likes.items()}


def _hollow_like(name: str, array: Array) -> Array:
    layout = kind_of(f"tensor {name!r}", array).layout(f"tensor {name!r}", array)
    if layout.dtype not in safetensors.DTYPES.values():
        raise Error(f"tensor {name!r} has dtype {layout.dtype}, which safetensors cannot hold")
    return hollow(layout.shape, layout.dtype)


def _entry_for(name: object, value: Array | Tensor) -> Entry:
    """A GPU's tensors come to the host one at a time."""
    if not isinstance(name, str) or not name.isprintable() or name == safetensors.METADATA:
        raise refusal("a tensor's name", name, f"printable text other than {safetensors.METADATA}")
    if not isinstance(value, Tensor):
        return Entry(_hollow_like(name, value), lambda: [NUMPY.adopt(value)])
    plain = value.unswizzled()
    factor = None if plain.global_scale is None else NUMPY.adopt(plain.global_scale)
    arrays = (_hollow_like(name, plain.data), _hollow_like(name, plain.scales), factor)
    like = plain._with(NUMPY, plain.axis, plain.block, arrays)
    return Entry(like, lambda: [plain._as_kind(NUMPY)])


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes Tensors named "<layer>.weight" and plain arrays into one safetensors file.

    A file at `path` is replaced once the new one is whole. `load` gives the same bits back.
    """
    file = path_of("path", path)
    if file.is_dir() or file.suffix == ".gguf":
        raise Error(f"path is {file}; expected the name of a safetensors file")
    if not isinstance(tensors, Mapping):
        raise refusal("tensors", tensors, "a dict from name to Tensor or array")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise refusal("metadata", metadata, "a dict of strings")
    entries = {name: _entry_for(name, value) for name, value in tensors.items()}
    try:
        with staged(file) as partial:
            write(partial, entries, metadata)
            check_loads_back(_entries_in(partial, file), entries)
    except OSError as error:
        raise Error(f"{file}: {error.strerror}") from error


def _entries_in(partial: Path, file: Path) -> dict[str, Entry]:
    stored, metadata = safetensors.read(Mappings(False).open(partial), file)
    return recognise(stored, compressed_tensors.exact_factors(metadata), ModelConfig(partial))


def check_loads_back(found: Mapping[str, Entry], entries: Mapping[str, Entry]) -> None:
    """Plain arrays can have names that mean something else to `load`."""
    for name, entry in entries.items():
        if name not in found or isinstance(found[name].like, Tensor) != isinstance(
            entry.like, Tensor
        ):
            raise Error(
                f"tensor {name!r} would load as part of quantized weights; wrap those in a Tensor,"
                " as bs.torch.tensors_of does for a model"
            )
