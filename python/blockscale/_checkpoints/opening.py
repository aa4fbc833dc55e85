"""From a path to a checkpoint's entries."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from .._arrays import Array, parse_device, torch_kind
from .._checks import path_of
from .._core import Error
from .._tensor import Tensor
from . import compressed_tensors, gguf, layouts, safetensors
from .entries import Entry, Mappings, fault, json_object
from .model_config import ModelConfig

INDEX_SUFFIX = ".safetensors.index.json"
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5,6})(\.\w+)")

_Value = TypeVar("_Value", Entry, safetensors.Stored)


def _siblings(file: Path) -> list[Path]:
    """All the shards that a name like model-00001-of-00003.gguf promises."""
    if (match := _SHARD.fullmatch(file.name)) is None:
        return [file]
    # gpt-oss counts from 0, up to and including the last number.
    stem, _, last, suffix = match.groups()
    files = [file.with_name(f"{stem}-{at:05}-of-{last}{suffix}") for at in range(int(last) + 1)]
    return files if files[0].exists() else files[1:]


def _listed(folder: Path, suffix: str) -> list[Path]:
    return sorted(file for file in folder.glob("*" + suffix) if not file.name.startswith("."))


def _weight_map(index: Path) -> dict[str, Path]:
    names = json_object(index.read_bytes(), index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise Error(f"{index}: it has no weight_map")
    for name, file in names.items():
        if not isinstance(file, str) or "/" in file or "\0" in file:
            raise fault(
                index, name, f"is in {file!r}; expected the name of a file beside the index"
            )
        if not (index.parent / file).is_file():
            raise fault(index, name, f"is in {file}, which is missing")
    return {name: index.parent / file for name, file in names.items()}


def _find_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files, and where an index says that each tensor is."""
    if path.is_dir():
        found = (
            _listed(path, INDEX_SUFFIX) or _listed(path, ".safetensors") or _listed(path, ".gguf")
        )
        if not found:
            raise Error(f"{path}: the folder has no safetensors or GGUF file")
        shards = _siblings(found[0])
        if others := [file for file in found if file not in shards]:
            raise Error(
                f"{path}: it is ambiguous, with both {found[0].name} and {others[0].name};"
                " name one of them"
            )
        if len(shards) > 1:
            return shards, {}
        path = found[0]
    if path.name.endswith(INDEX_SUFFIX) and path.is_file():
        places = _weight_map(path)
        files = sorted(set(places.values()))
        for shard in _siblings(files[0]):
            if shard not in files and shard.exists():
                raise Error(
                    f"{path}: it lists no tensor of {shard.name}; list them, or remove that"
                )
        return files, places
    return _siblings(path) if path.suffix == ".gguf" else [path], {}


def _add(known: dict[str, _Value], more: dict[str, _Value]) -> None:
    for name, value in more.items():
        if name in known:
            raise fault(value.file, name, f"is also in {known[name].file}")
        known[name] = value


class Checkpoint:
    def __init__(self, path: Path, is_writable: bool = False) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self.config = ModelConfig(self.folder)
        self.mappings = Mappings(is_writable)
        self.metadata: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        try:
            self.files, places = _find_files(path)
            self._read(places)
        except OSError as error:
            raise Error(f"{error.filename or path}: {error.strerror}") from error

    def _read(self, places: dict[str, Path]) -> None:
        stored: dict[str, safetensors.Stored] = {}
        exact: dict[str, Array] = {}
        for file in self.files:
            whole = self.mappings.open(file)
            if bytes(whole[:4]) == gguf.MAGIC:
                entries, count = gguf.read(whole, file)
                if count != len(self.files):
                    raise Error(
                        f"{file}: it is one of {count} shards, but its name does not say so"
                    )
                _add(self.entries, entries)
                continue
            arrays, metadata = safetensors.read(whole, file)
            _add(stored, arrays)
            try:
                exact |= compressed_tensors.exact_factors(metadata)
            except Error as error:
                raise Error(f"{file}: {error}") from None
            self.metadata |= metadata
        for name, file in places.items():
            if name not in stored or stored[name].file != file:
                raise fault(file, name, "is missing, though the index puts it there")
        _add(self.entries, layouts.recognise(stored, exact, self.config))


def load(path: str | os.PathLike[str], device: object = None) -> dict[str, Any]:
    """Opens a safetensors file, a folder of them or a GGUF file, memory-mapped.

    Block-scaled weights come as a Tensor named "<layer>.weight", and the rest as plain arrays.
    They are NumPy's and read-only, unless `device` names one for PyTorch.
    """
    kind = None if device is None else torch_kind(parse_device(device))
    tensors = {}
    for name, entry in Checkpoint(path_of("path", path), kind is not None).entries.items():
        value = entry.read()
        if kind is not None:
            value = value._as_kind(kind) if isinstance(value, Tensor) else kind.adopt(value)
        tensors[name] = value
    return tensors
