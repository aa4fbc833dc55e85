"""Linear layers whose weights are divided among the processes of a torch.distributed group."""

import itertools
from typing import Any

import torch
from torch import distributed
from torch.distributed import _functional_collectives as collectives
from torch.nn import functional

from .._core import Error
from .._tensor import Tensor
from ._linear import Layer, autocast_dtype, checked_bias
from ._weights import as_torch, cloned


class _Shards:
    """Nearly equal runs of whole blocks along one of the weights' axes."""

    def __init__(self, weight: Tensor, axis: int, group: Any) -> None:
        if not distributed.is_initialized():
            raise Error("torch.distributed is not initialized; call init_process_group first")
        self.group = distributed.group.WORLD if group is None else group
        count, extent = distributed.get_world_size(group), weight.shape[axis]
        # Rows are cut as columns would be, so that one layer's results suit the next one's shards.
        unit = max(weight.block)
        if extent % unit or unit % weight.block[axis] or extent < count * unit:
            unit = weight.block[axis]
        units = -(-extent // unit)
        if units < count:
            raise Error(
                f"weight has {units} block(s) along axis {axis};"
                f" expected one for each of {count} processes"
            )
        bounds = [min(units * rank // count * unit, extent) for rank in range(count + 1)]
        self.widths = [end - start for start, end in itertools.pairwise(bounds)]
        self.start, self.end = bounds[distributed.get_rank(group) :][:2]

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[..., self.start : self.end]

    def gathered(self, part: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(part, (0, max(self.widths) - part.shape[-1]))[None].contiguous()
        parts = collectives.wait_tensor(collectives.all_gather_tensor(padded, 0, self.group))
        return torch.cat([parts[at, ..., :width] for at, width in enumerate(self.widths)], -1)

    def summed(self, part: torch.Tensor) -> torch.Tensor:
        return collectives.wait_tensor(collectives.all_reduce(part.contiguous(), "sum", self.group))

    def same(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.view_as(whole)


class _Exchange(torch.autograd.Function):
    """One of the shards' methods, whose gradient is another."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shards: _Shards, there: str, back: str) -> Any:
        ctx.shards, ctx.back = shards, back
        return getattr(shards, there)(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return getattr(ctx.shards, ctx.back)(gradient), None, None, None


class ColumnParallelLinear(Layer):
    """Each process gives the whole [N, K] weights and bias, and keeps a run of the N results."""

    _rank = 2

    def __init__(
        self,
        weight: Tensor,
        bias: torch.Tensor | None = None,
        activations: str | None = None,
        rule: str = "rceil",
        *,
        group: Any = None,
        gather_output: bool = True,
    ) -> None:
        weight = as_torch("weight", weight, 2).unswizzled()
        shards = _Shards(weight, 0, group)
        if (bias := checked_bias(bias, weight)) is not None:
            bias = torch.nn.Parameter(shards.own(bias).detach().clone(), bias.requires_grad)
        super().__init__(cloned(weight[shards.start : shards.end]), bias, activations, rule)
        self._shards, self.gather_output = shards, gather_output

    def forward(self, x: torch.Tensor) -> Any:
        part = self._product(_Exchange.apply(x, self._shards, "same", "summed"), bias=self.bias)
        return (
            _Exchange.apply(part, self._shards, "gathered", "own") if self.gather_output else part
        )


class RowParallelLinear(Layer):
    """Each process gives the whole [N, K] weights and bias, and keeps a run of the K inputs.

    Their sums are added in `reduce_dtype`, and then rounded to the input's type.
    """

    _rank = 2

    def __init__(
        self,
        weight: Tensor,
        bias: torch.Tensor | None = None,
        activations: str | None = None,
        rule: str = "rceil",
        *,
        group: Any = None,
        input_is_parallel: bool = False,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        weight = as_torch("weight", weight, 2).unswizzled()
        shards = _Shards(weight, 1, group)
        super().__init__(cloned(weight[:, shards.start : shards.end]), bias, activations, rule)
        self._shards, self.input_is_parallel, self.reduce_dtype = (
            shards,
            input_is_parallel,
            reduce_dtype,
        )

    def forward(self, x: torch.Tensor) -> Any:
        if not self.input_is_parallel:
            if x.shape[-1] != sum(self._shards.widths):
                raise Error(
                    f"x has shape {tuple(x.shape)}; expected K = {sum(self._shards.widths)}"
                )
            x = _Exchange.apply(x, self._shards, "own", "gathered")
        part = self._product(x, out_dtype=self.reduce_dtype)
        sums = _Exchange.apply(part, self._shards, "summed", "same")
        return (sums if self.bias is None else sums + self.bias).to(autocast_dtype(x))
