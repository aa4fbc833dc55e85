"""PyTorch modules with block-scaled weights, and ways to put them into a model."""

from ._checkpoint import load_, tensors_of
from ._experts import Experts
from ._linear import GroupedLinear, Linear, linear
from ._parallel import ColumnParallelLinear, RowParallelLinear
from ._pretrained import from_pretrained
from ._swap import Report, quantize_
from ._torchao import from_torchao, to_torchao

__all__ = [
    "ColumnParallelLinear",
    "Experts",
    "GroupedLinear",
    "Linear",
    "Report",
    "RowParallelLinear",
    "from_pretrained",
    "from_torchao",
    "linear",
    "load_",
    "quantize_",
    "tensors_of",
    "to_torchao",
]
