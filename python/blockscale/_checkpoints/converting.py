"""Writes a checkpoint's new entries as a file, or as a folder like the old one."""

import itertools
import json
import re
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

# The same weights in other forms, and descriptions of the old ones.
_OUTDATED = re.compile(
    r"((diffusion_)?pytorch_|tf_|flax_|rust_)?(model|consolidated)([-.].*)?"
    r"\.(safetensors|bin|pt|pth|h5|msgpack|onnx|ot|tflite)(\.index\.json)?"
    rf"|.*\.gguf|{re.escape(model_config.MODELOPT_FILE)}"
)


def _stem(checkpoint: Checkpoint) -> str:
    first = checkpoint.files[0]
    is_named = first.name.startswith(("diffusion_pytorch_model", "adapter_model"))
    return re.split(r"-\d{5}-of-|\.safetensors", first.name)[0] if is_named else "model"


def _beside(checkpoint: Checkpoint) -> list[Path]:
    return [
        each
        for each in sorted(checkpoint.folder.iterdir())
        if each not in checkpoint.files
        and each.name[0] != "."
        and not each.name.endswith(INDEX_SUFFIX)
    ]


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """The tokenizer's files and the like."""
    return [
        each
        for each in _beside(checkpoint)
        if each.is_file() and not _OUTDATED.fullmatch(each.name)
    ]


def _gives_folder(checkpoint: Checkpoint, target: Path) -> bool:
    return checkpoint.path.is_dir() and target.suffix != ".safetensors"


def left_out(checkpoint: Checkpoint, target: Path) -> list[str]:
    """What lies beside the weights, and is not copied to a folder."""
    if not _gives_folder(checkpoint, target):
        return []
    copied = _companions(checkpoint)
    return [each.name for each in _beside(checkpoint) if each not in copied]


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
    weights = re.escape(_stem(checkpoint)) + r"(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    for each in inside:
        if each.is_dir() or not (each.name in rewritten or re.fullmatch(weights, each.name)):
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
        fields[model_config.KEY] = compressed_tensors.config_for(entries, fields)
    if any(
        entry.layout and not isinstance(entry.like, Tensor) and entry.like.dtype == "float32"
        for entry in entries.values()
    ):
        fields |= {key: "float32" for key in ("dtype", "torch_dtype") if key in fields}
    _write_json(folder / model_config.FILE, fields)


def _write_folder(
    checkpoint: Checkpoint,
    entries: Mapping[str, Entry],
    folder: Path,
    after_each: Callable[[str], object],
) -> None:
    folder.mkdir()
    stem, companions = _stem(checkpoint), _companions(checkpoint)
    places: dict[str, str] = {}
    total = 0
    shards = [
        dict(shard) for _, shard in itertools.groupby(entries.items(), lambda pair: pair[1].file)
    ] or [{}]
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = folder / f"{stem}{part}.safetensors"
        sizes = saving.write(file, shard, checkpoint.metadata, after_each)
        places |= dict.fromkeys(sizes, file.name)
        total += sum(sizes.values())
    # The index also tells the weights from other safetensors files.
    if len(shards) > 1 or any(each.suffix == ".safetensors" for each in companions):
        index = {"metadata": {"total_size": total}, "weight_map": places}
        _write_json(folder / f"{stem}{INDEX_SUFFIX}", index)
    for each in companions:
        shutil.copyfile(each, folder / each.name)
    _write_config(checkpoint, entries, folder)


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
    is_folder = _gives_folder(checkpoint, target)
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
            _write_folder(checkpoint, entries, partial, after_each)
        try:
            saving.check_loads_back(Checkpoint(partial).entries, entries)
        except Error as error:
            raise Error(f"{target} would not load, so it was not written: {error}") from None
        # Something may have taken the name meanwhile.
        _check_target(checkpoint, target, is_folder, replaces)
