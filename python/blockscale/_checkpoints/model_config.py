"""What a model's config.json says of its weights."""

import fnmatch
import functools
from pathlib import Path
from typing import Any

from .._checks import refusal
from .entries import json_object

FILE = "config.json"
KEY = "quantization_config"
# ModelOpt keeps a copy of that key's contents here.
MODELOPT_FILE = "hf_quant_config.json"


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class ModelConfig:
    """It is read only if a question needs it."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / FILE

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        return json_object(self.file.read_bytes(), self.file) if self.file.is_file() else {}

    @property
    def quantization(self) -> Any:
        return self.fields.get(KEY) or _at(self.fields, "text_config", KEY)

    @property
    def block(self) -> tuple[int, ...] | None:
        """Of FP8 weights."""
        block = _at(self.quantization, "weight_block_size")
        if block is None:
            return None
        if not isinstance(block, list) or not all(type(n) is int and n > 0 for n in block):
            raise refusal(f"{self.file}: weight_block_size", block, "a list of positive integers")
        return tuple(block)

    def quark_type(self, layer: str) -> object:
        """A layer's own scheme goes before a pattern's, its class's and the model's."""
        by_name = _at(self.quantization, "layer_quant_config")
        by_name = by_name if isinstance(by_name, dict) else {}
        schemes = [
            by_name.get(layer),
            *(each for pattern, each in by_name.items() if fnmatch.fnmatchcase(layer, pattern)),
            _at(self.quantization, "layer_type_quant_config", "Linear"),
            _at(self.quantization, "global_quant_config"),
        ]
        return _at(next(filter(None, schemes), None), "weight", "dtype")
