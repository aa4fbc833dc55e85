"""Block-scaled (MXFP8, MXFP6, MXFP4, MXINT8, NVFP4) quantize, dequantize and matmul."""

import importlib
from typing import Any

from ._checkpoints.opening import load
from ._checkpoints.saving import save
from ._core import Error, GraphTensor, cuda_device_count, get_num_threads
from ._core import version as _version
from ._formats import FORMATS
from ._graph import Graph
from ._matmul import grouped_linear, linear, matmul
from ._plan import Plan, record_plans
from ._prepare import prepare
from ._quantize import quantize
from ._settings import set_num_threads
from ._tensor import Tensor

__version__ = _version()

__all__ = [
    "FORMATS",
    "Error",
    "Graph",
    "GraphTensor",
    "Plan",
    "Tensor",
    "cuda_device_count",
    "get_num_threads",
    "grouped_linear",
    "linear",
    "load",
    "matmul",
    "prepare",
    "quantize",
    "record_plans",
    "save",
    "set_num_threads",
]


def __getattr__(name: str) -> Any:
    """Imports `torch` when it is first used, since it needs PyTorch."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".torch", __name__)
