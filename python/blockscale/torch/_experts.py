"""A mixture of experts, in two grouped matmuls."""

from typing import Any

import torch

from .._arrays import type_name
from .._core import Error
from .._matmul_plan import GATED
from .._tensor import Tensor
from ._linear import GroupedLinear


def _check_routing(x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> None:
    for name, value in (("x", x), ("indices", indices), ("weights", weights)):
        if not isinstance(value, torch.Tensor):
            raise Error(f"{name} is of type {type_name(value)}; expected a PyTorch array")
        if value.ndim != 2 or value.shape[0] != x.shape[0]:
            raise Error(
                f"{name} has shape {tuple(value.shape)}; expected 2 axes, and a row a token"
            )
    if indices.dtype not in (torch.int32, torch.int64):
        raise Error(f"indices has dtype {indices.dtype}; expected int32 or int64")
    if weights.shape != indices.shape:
        raise Error(f"weights has shape {tuple(weights.shape)}; expected {tuple(indices.shape)}")


class Experts(torch.nn.Module):
    """`gate_up` is [E, 2I, H] with a gated `activation`, or else [E, I, H]. `down` is [E, H, I]."""

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: str = "swiglu",
        activations: str | None = None,
        rule: str = "rceil",
    ) -> None:
        super().__init__()
        self.gate_up_proj = GroupedLinear(gate_up, gate_up_bias, activations, rule, activation)
        self.down_proj = GroupedLinear(down, down_bias, activations, rule)
        self.num_experts = len(down)
        wanted = (len(down), down.shape[2] * (2 if activation in GATED else 1))
        if gate_up.shape[:2] != wanted:
            raise Error(
                f"gate_up has shape {gate_up.shape}; expected it to start with {wanted},"
                f" for {activation} and down of shape {down.shape}"
            )

    def forward(self, x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> Any:
        """x is [T, H]. Token t goes to the experts indices[t], whose results are added up with
        weights[t]. An index that is negative, or E or more, stands for none."""
        _check_routing(x, indices, weights)
        tokens, each = indices.shape
        experts, order = indices.where(indices >= 0, self.num_experts).flatten().sort(stable=True)
        bounds = torch.arange(self.num_experts, device=x.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, bounds, right=True, out_int32=True)
        results = self.down_proj(self.gate_up_proj(x[order // each], offsets), offsets)
        by_token = torch.empty_like(results).index_copy_(0, order, results)
        weighted = by_token.view(tokens, each, results.shape[1]) * weights[..., None].float()
        return weighted.sum(1).to(results.dtype)
