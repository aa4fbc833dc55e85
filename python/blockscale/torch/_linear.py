"""Linear layers on frozen, quantized weights."""

from typing import Any

import torch
from torch.nn import functional

from .. import _matmul
from .._arrays import kind_of, type_name
from .._checks import one_of
from .._core import Error
from .._formats import RULES, format_named
from .._matmul_plan import ACTIVATIONS, OSS_BETA, OSS_LIMIT
from .._tensor import Tensor
from ._operators import flatten, prepared_from, unflatten
from ._weights import QuantizedWeights, as_torch


def activate(activation: str, sums: torch.Tensor) -> torch.Tensor:
    """What the fused epilogue does, in a form that autograd can follow."""
    if activation == "swiglu":
        gate, up = sums.chunk(2, -1)
        return functional.silu(gate) * up
    if activation == "swiglu_oss":
        gate, up = sums[..., ::2].clamp(max=OSS_LIMIT), sums[..., 1::2].clamp(-OSS_LIMIT, OSS_LIMIT)
        return gate * torch.sigmoid(OSS_BETA * gate) * (up + 1)
    if activation == "gelu_tanh":
        return functional.gelu(sums, approximate="tanh")
    return functional.silu(sums) if activation == "silu" else functional.relu(sums)


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _multiply(x: torch.Tensor, w: Tensor, offsets: torch.Tensor | None, **options: Any) -> Any:
    if offsets is None:
        return _matmul.linear(x, w, **options)
    return _matmul.grouped_linear(x, w, offsets, **options)


def _input_gradient(gradient: torch.Tensor, w: Tensor, offsets: torch.Tensor | None) -> Any:
    # A GPU has no fast grouped route for blocks across the sum. BF16 holds these weights exactly.
    fits = w.global_scale is None and w.scales.dtype == torch.uint8
    if (
        offsets is not None
        and gradient.is_cuda
        and gradient.dtype == torch.bfloat16
        and fits
        and w.shape[1] % 8 == w.shape[2] % 8 == 0
    ):
        has_group = torch.arange(len(gradient), device=gradient.device) < offsets[-1]
        product = torch._grouped_mm(gradient.contiguous(), w.dequantize("bfloat16"), offsets)
        return torch.where(has_group[:, None], product, 0)
    return linear(gradient, w.mT, offsets=offsets)


def _bias_gradient(gradient: torch.Tensor, offsets: torch.Tensor | None, shape: torch.Size) -> Any:
    if offsets is not None:
        rows = torch.arange(len(gradient), device=gradient.device, dtype=torch.int32)
        sums = gradient.new_zeros((len(offsets) + 1, gradient.shape[1]), dtype=torch.float32)
        gradient = sums.index_add(
            0, torch.searchsorted(offsets, rows, right=True), gradient.float()
        )[:-1]
    return gradient.sum_to_size(shape)


class _Product(torch.autograd.Function):
    """Quantizing the input counts as the identity."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        offsets: torch.Tensor | None,
        options: dict[str, Any],
        form: str,
        blocking: list[int],
        *arrays: torch.Tensor,
    ) -> Any:
        ctx.save_for_backward(offsets, *arrays)
        ctx.traits = form, blocking, x.dtype, None if bias is None else bias.shape
        return _multiply(
            x, prepared_from(list(arrays), form, blocking), offsets, bias=bias, **options
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        offsets, *arrays = ctx.saved_tensors
        form, blocking, dtype, bias_shape = ctx.traits
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = _input_gradient(gradient.to(dtype), unflatten(arrays, form, blocking), offsets)
        if ctx.needs_input_grad[1]:
            of_bias = _bias_gradient(gradient, offsets, bias_shape)
        return of_x, of_bias, *[None] * (4 + len(arrays))


def linear(
    x: torch.Tensor,
    w: Tensor,
    bias: torch.Tensor | None = None,
    *,
    offsets: torch.Tensor | None = None,
    quantize_input: str | None = None,
    input_rule: str = "rceil",
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """bs.linear, or with `offsets` bs.grouped_linear, with gradients for x and the bias."""
    if not isinstance(x, torch.Tensor):
        raise Error(f"x is of type {type_name(x)}; expected a PyTorch array")
    if (dtype := autocast_dtype(x)) != x.dtype:
        x = x.to(dtype)
    options = {"quantize_input": quantize_input, "input_rule": input_rule, "out_dtype": out_dtype}
    if not (
        torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    ):
        return _multiply(x, w, offsets, bias=bias, activation=activation, **options)
    arrays, form, blocking = flatten(w)
    if activation is None:
        return _Product.apply(x, bias, offsets, options, form, blocking, *arrays)
    one_of("activation", activation, ACTIVATIONS)
    sums = _Product.apply(
        x, bias, offsets, {**options, "out_dtype": "float32"}, form, blocking, *arrays
    )
    return activate(activation, sums).to(out_dtype or x.dtype)


def checked_bias(bias: Any, weight: Tensor) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    kind_of("bias", bias)
    if tuple(bias.shape) != weight.shape[:-1]:
        raise Error(f"bias has shape {tuple(bias.shape)}; expected {weight.shape[:-1]}")
    if isinstance(bias, torch.nn.Parameter):
        return bias
    return torch.nn.Parameter(weight._kind.adopt(bias), requires_grad=False)


class Layer(QuantizedWeights):
    _rank: int

    def __init__(
        self,
        weight: Tensor,
        bias: torch.Tensor | None = None,
        activations: str | None = None,
        rule: str = "rceil",
        activation: str | None = None,
    ) -> None:
        """`activations` is a format to which inputs are quantized, by `rule`. `activation` is a
        function of the results, as in bs.linear."""
        torch.nn.Module.__init__(self)
        weight = as_torch("weight", weight, self._rank)
        form = None if activations is None else format_named("activations", activations)
        self.activations, self.rule = (
            form and form.name,
            one_of("rule", rule, form.rules if form else RULES[:1]),
        )
        self.activation = activation and one_of("activation", activation, ACTIVATIONS)
        self.out_features, self.in_features = weight.shape[-2:]
        self.register_parameter("bias", checked_bias(bias, weight))
        self._hold(weight)

    def _product(self, x: torch.Tensor, **options: Any) -> Any:
        return linear(
            x,
            self._stored(),
            quantize_input=self.activations,
            input_rule=self.rule,
            activation=self.activation,
            **options,
        )

    def extra_repr(self) -> str:
        settings = {
            "shape": self._shape,
            "weights": self._form.split(" ")[0],
            "activations": self.activations,
            "bias": self.bias is not None,
            "activation": self.activation,
        }
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


class Linear(Layer, torch.nn.Linear):
    """nn.Linear with a Tensor [N, K] as its weight. It is one, so that LoRA libraries find it."""

    _rank = 2

    def forward(self, input: torch.Tensor) -> Any:
        return self._product(input, bias=self.bias)


class GroupedLinear(Layer):
    """A stack of linear layers: a Tensor [E, N, K], and perhaps a bias [E, N]."""

    _rank = 3

    def forward(self, x: torch.Tensor, offsets: torch.Tensor) -> Any:
        """The rows of x are sorted by layer, and int32 `offsets` has each one's end."""
        return self._product(x, bias=self.bias, offsets=offsets)
