"""Writes a checkpoint's new entries as a file, or as a folder like the old one."""

import itertools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._core import Error
from .._tensor import Tensor
from . import compressed_tensors, model_config, saving
from .entries import Entry
from .opening import INDEX_SUFFIX, Checkpoint
from .replacing import staged

_WEIGHTS = (".safetensors", INDEX_SUFFIX)
# The same weights in other forms, and descriptions of the old ones.
_OUTDATED = (
    *_WEIGHTS,
    ".gguf",
    ".bin",
    ".bin.index.json",
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".onnx",
    ".ot",
    ".tflite",
    model_config.MODELOPT_FILE,
)


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """The tokenizer's files and the like."""
    files = sorted(checkpoint.folder.iterdir())
    return [
        each
        for each in files
        if each.is_file() and not each.name.endswith(_OUTDATED) and each.name[0] != "."
    ]


def _check_target(checkpoint: Checkpoint, target: Path, is_folder: bool, replaces: bool) -> None:
    if not target.parent.is_dir():
        raise Error(f"{target.parent}: there is no such folder")
    if not target.exists() and not target.is_symlink():
        return
    sources = [
        checkpoint.path,
        *checkpoint.files,
        *(each.resolve().parent for each in checkpoint.files),
    ]
    if target.exists() and any(map(target.samefile, sources)):
        raise Error(f"{target}: it is the input, which is never overwritten")
    if target.is_dir() != is_folder or (is_folder and target.is_symlink()):
        raise Error(f"{target}: it exists, and is not a {'folder' if is_folder else 'file'}")
    inside = list(target.iterdir()) if is_folder else [target]
    if inside and not replaces:
        raise Error(f"{target}: it exists; --force replaces it")
    rewritten = {each.name for each in _companions(checkpoint)} if is_folder else {target.name}
    for each in inside:
        if each.is_dir() or not (each.name in rewritten or each.name.endswith(_WEIGHTS)):
            raise Error(f"{target}: replacing it would lose {each.name}")


def _write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def _write_config(checkpoint: Checkpoint, entries: Mapping[str, Entry], folder: Path) -> None:
    fields = dict(checkpoint.config.fields)
    if not fields:
        return
    fields.pop(model_config.KEY, None)
    if isinstance(text := fields.get("text_config"), dict):
        fields["text_config"] = {key: text[key] for key in text if key != model_config.KEY}
    if any(isinstance(entry.like, Tensor) for entry in entries.values()):
        fields[model_config.KEY] = compressed_tensors.config_for(entries)
    _write_json(folder / model_config.FILE, fields)


def convert(
    checkpoint: Checkpoint,
    entries: Mapping[str, Entry],
    target: Path,
    replaces: bool,
    on_start: Callable[[], Callable[[str], object]],
) -> None:
    """`on_start` gives the function to call with each entry's name, once that is written."""
    if target.suffix == ".gguf":
        raise Error(f"{target}: the output is safetensors, so its name cannot end in .gguf")
    is_folder = checkpoint.path.is_dir() and target.suffix != ".safetensors"
    target = target.absolute() if target.name not in ("", "..") else target.resolve()
    _check_target(checkpoint, target, is_folder, replaces)
    on_written = on_start()

    def after_each(name: str) -> None:
        checkpoint.mappings.release_pages()
        on_written(name)

    with staged(target) as partial:
        if not is_folder:
            saving.write(partial, entries, checkpoint.metadata, after_each)
        else:
            partial.mkdir()
            places: dict[str, str] = {}
            total = 0
            shards = [
                dict(shard)
                for _, shard in itertools.groupby(entries.items(), lambda pair: pair[1].file)
            ] or [{}]
            for number, shard in enumerate(shards, 1):
                part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
                file = partial / f"model{part}.safetensors"
                sizes = saving.write(file, shard, checkpoint.metadata, after_each)
                places |= dict.fromkeys(sizes, file.name)
                total += sum(sizes.values())
            if len(shards) > 1:
                index = {"metadata": {"total_size": total}, "weight_map": places}
                _write_json(partial / f"model{INDEX_SUFFIX}", index)
            for each in _companions(checkpoint):
                shutil.copyfile(each, partial / each.name)
            _write_config(checkpoint, entries, partial)
        # Something may have taken the name meanwhile.
        _check_target(checkpoint, target, is_folder, replaces)
