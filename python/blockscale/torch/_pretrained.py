"""From a folder to a transformers model."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .._checkpoints import model_config
from .._checkpoints.opening import load
from .._checks import path_of, refusal
from .._core import Error
from ._checkpoint import load_into
from ._swap import candidates


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since a checkpoint does not have those that a model computes."""
    thread = threading.get_ident()

    def to_meta(_module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds for a bad field.
        raise Error(f"{file}: transformers cannot use it: {error!r}") from error


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The parts that transformers does not narrow."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        names |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, value in model.state_dict(keep_vars=True).items():
        if value.is_floating_point() and any(f".{each}." in f".{name}." for each in names):
            value.data = value.data.float()


def _renamed(model: Any, tensors: Mapping[str, Any], path: object) -> dict[str, Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    transforms = sorted(
        get_model_conversion_mapping(model), key=lambda each: not isinstance(each, WeightRenaming)
    )
    known = model.state_dict().keys()
    result = {}
    for stored, value in tensors.items():
        name = stored
        for transform in transforms:
            new_name, pattern = transform.rename_source_key(name)
            if isinstance(transform, WeightRenaming):
                name = new_name
            elif pattern is not None and ".experts." not in name:
                raise Error(f"{path}: transformers rearranges {stored!r}, and this loader does not")
        name = stored if name not in known and stored in known else name
        if name in result:
            raise Error(f"{path}: two of its tensors stand for {name!r}")
        result[name] = value
    return result


def from_pretrained(
    folder: str | os.PathLike[str],
    device: object = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    activations: str | None = None,
    rule: str = "rceil",
) -> Any:
    """The transformers model of a local folder, with its quantized weights as they are stored."""
    import transformers

    path = path_of("folder", folder)
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise refusal("dtype", dtype, "torch.bfloat16, torch.float16 or torch.float32")
    settings = model_config.ModelConfig(path)
    if not settings.fields:
        raise Error(f"{settings.file}: there is no such file")
    with _blaming(settings.file):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if not isinstance(config.architectures or [], list):
        raise refusal(f"{settings.file}: architectures", config.architectures, "a list")
    for each in (config, config.get_text_config()):
        vars(each).pop(model_config.KEY, None)
    architecture: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if not hasattr(architecture, "_from_config"):
        raise Error(f"{settings.file}: transformers has no architecture {config.architectures}")
    with _blaming(settings.file), _parameters_on_meta():
        model = architecture._from_config(config, dtype=dtype)
    _keep_in_float32(model, dtype)
    found = candidates(model)
    for candidate in found:
        if candidate.weights[0].dtype != dtype:
            candidate.obstacle = "the model keeps it in float32"
    tensors = _renamed(model, load(path, "cpu"), path)
    load_into(model, found, tensors, path, activations, rule, device)
    if (path / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    return model.to(device).eval()
