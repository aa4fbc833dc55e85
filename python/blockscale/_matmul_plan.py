"""The graphs behind matmul, linear and grouped_linear."""

from typing import Literal, NamedTuple, TypeVar

import numpy as np

from ._arrays import float_type
from ._checks import refusal
from ._core import Error, GraphTensor
from ._formats import Format, find_format
from ._layout import Layout, Shape, dense
from ._plan import Plan
from ._recipe import Quantized, Recipe, cache_plans, quantized_layout

_MODES = {"relu": "relu_fwd", "gelu_tanh": "gelu_approx_tanh_fwd", "silu": "swish_fwd"}
GATED = ("swiglu", "swiglu_oss")
ACTIVATIONS = (*_MODES, *GATED)

# gpt-oss's constants.
OSS_LIMIT = 7.0
OSS_BETA = 1.702

_AnyLayout = TypeVar("_AnyLayout", bound=Layout | Quantized)


class Request(NamedTuple):
    a: Layout | Quantized
    b: Layout | Quantized
    is_linear: bool
    offsets: Layout | None
    input_format: Format | None
    input_rule: str
    bias: Layout | None
    activation: str | None
    alpha: float
    residual: Layout | None
    out_dtype: str | None
    exact: bool
    device: int
    engine: str | None


class Planned(NamedTuple):
    plan: Plan
    # The inputs before the residual may end with buffers of one float32 zero, in place of others.
    zero_count: int
    unused_inputs: Literal["none", "operands", "all"]


def _check_groups(offsets: Layout, x: Shape, w: Shape, both: str) -> None:
    if (len(x), len(w)) != (2, 3):
        raise Error(f"{both}; expected [M, K] and [E, N, K]")
    if (offsets.dtype, offsets.shape) != ("int32", w[:1]):
        raise Error(
            f"offsets has dtype {offsets.dtype} and shape {offsets.shape};"
            f" expected int32 of shape {w[:1]}, an end row for each expert"
        )


class _Shapes:
    """NumPy's rules: the shapes that the caller sees, and the equal ranks that a graph needs."""

    def __init__(self, request: Request) -> None:
        self.names = ("x", "w") if request.is_linear else ("a", "b")
        a, b = request.a, request.b
        both = f"{self.names[0]} has shape {a.shape} and {self.names[1]} has shape {b.shape}"
        if request.offsets is not None:
            _check_groups(request.offsets, a.shape, b.shape, both)
        elif not a.shape or not b.shape or (request.is_linear and len(b.shape) != 2):
            expected = "[..., K] and [N, K]" if request.is_linear else "an axis in each"
            raise Error(f"{both}; expected {expected}")
        self._has_rows, self._has_columns = len(a.shape) > 1, len(b.shape) > 1
        a = a if self._has_rows else a.with_axis(0)
        b = b if self._has_columns else b.with_axis(1)
        b = b.transposed() if request.is_linear else b
        if a.shape[-1] != b.shape[-2]:
            raise Error(f"{both}; expected the same K, not {a.shape[-1]} and {b.shape[-2]}")
        self._is_grouped = request.offsets is not None
        try:
            self._batch = (
                () if self._is_grouped else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            )
        except ValueError:
            raise Error(f"{both}; expected leading axes that broadcast") from None
        while len(a.shape) < len(b.shape):
            a = a.with_axis(0)
        while len(b.shape) < len(a.shape):
            b = b.with_axis(0)
        self.a, self.b = a, b

        rows = a.shape[-2:-1] if self._has_rows else ()
        self.sums: Shape = (*self._batch, *rows, *(b.shape[-1:] if self._has_columns else ()))
        self.result = self.sums
        if request.activation in GATED:
            if b.shape[-1] % 2:
                raise Error(
                    f"{both}; activation {request.activation!r} needs an even N, not {b.shape[-1]}"
                )
            self.result = (*self.sums[:-1], self.sums[-1] // 2)

    def bias(self, layout: Layout) -> Layout:
        if self._is_grouped:
            return layout.broadcast("bias", (self.b.shape[0], self.b.shape[2])).with_axis(1)
        return self.as_matrices(layout.broadcast("bias", self.sums))

    def as_matrices(self, layout: _AnyLayout) -> _AnyLayout:
        """A layout of the result's rank, with the axes that vector operands dropped put back."""
        result: Layout | Quantized = layout.with_axis(0) if self._is_grouped else layout
        if not self._has_rows:
            result = result.with_axis(len(self._batch))
        if not self._has_columns:
            result = result.with_axis(len(self._batch) + 1)
        return result  # type: ignore[return-value]


def default_dtype(plain: set[str]) -> str:
    """From the types of the operands that are not Tensors."""
    return plain.pop() if plain in ({"float16"}, {"bfloat16"}) else "float32"


@cache_plans
def result_of(request: Request) -> tuple[Format | None, Layout | Quantized]:
    """The format, if any, and the layout of a new result."""
    shape = _Shapes(request).result
    form = find_format(request.out_dtype)
    if form is not None:
        return form, quantized_layout("the result", form, shape, len(shape) - 1)
    plain = {layout.dtype for layout in (request.a, request.b) if isinstance(layout, Layout)}
    dtype = request.out_dtype or default_dtype(plain)
    return None, dense(float_type("out_dtype", dtype, ", or a format's name"), shape)


def _unused_inputs(request: Request, shapes: _Shapes) -> Literal["none", "operands", "all"]:
    """A graph has no empty tensors."""
    if request.offsets is not None and request.offsets.shape == (0,):
        return "all"
    return "operands" if shapes.a.shape[-1] == 0 else "none"


def _add_sums(
    recipe: Recipe, request: Request, shapes: _Shapes, bias_layout: Layout | None
) -> tuple[GraphTensor, int]:
    """alpha * a @ b + bias, and how many zeros the graph takes after the inputs that it uses."""
    unused = _unused_inputs(request, shapes)
    operands = offsets = bias = None
    if unused == "none":
        a_name, b_name = shapes.names
        a = recipe.operand(a_name, shapes.a)
        if (form := request.input_format) is not None:
            a = recipe.requantize(
                a_name, a, _input_layout(request, form, shapes), request.input_rule
            )
        operands = (a, recipe.operand(b_name, shapes.b))
    if unused != "all":
        offsets = request.offsets and recipe.declare("offsets", request.offsets)
        bias = bias_layout and recipe.declare("bias", bias_layout)

    if operands is None:
        return _add_bias_alone(recipe, shapes, offsets, bias), 1 if offsets is None else 2
    fused_bias = bias if offsets is not None and request.alpha == 1 else None
    sums = recipe.matmul(
        *operands, exact=request.exact, group_offsets=offsets, group_bias=fused_bias
    )
    if request.alpha != 1:
        sums = recipe.pointwise("mul", sums, recipe.scalar(float(request.alpha)))
    if bias is None or fused_bias is not None:
        return sums, 0
    if offsets is None:
        return recipe.pointwise("add", sums, bias), 0
    return recipe.pointwise("add", sums, _add_bias_alone(recipe, shapes, offsets, bias)), 2


def _add_bias_alone(
    recipe: Recipe, shapes: _Shapes, offsets: GraphTensor | None, bias: GraphTensor | None
) -> GraphTensor:
    """Each row's bias. With groups that is a product of zeros: only a matmul knows the groups."""

    def zeros(shape: Shape) -> GraphTensor:
        return recipe.declare("zeros", dense("float32", ()).broadcast("zeros", shape))

    if offsets is None:
        sums = recipe.pointwise("identity", zeros(shapes.as_matrices(dense("", shapes.sums)).shape))
        return sums if bias is None else recipe.pointwise("add", sums, bias)
    a, b = zeros((*shapes.a.shape[:2], 1)), zeros((shapes.b.shape[0], 1, shapes.b.shape[2]))
    return recipe.matmul(a, b, group_offsets=offsets, group_bias=bias)


def _input_layout(request: Request, form: Format, shapes: _Shapes) -> Quantized:
    if isinstance(request.a, Quantized):
        raise refusal("quantize_input", form.name, "None, since x is a Tensor already")
    return quantized_layout("x", form, shapes.a.shape, len(shapes.a.shape) - 1)


def _add_gate(recipe: Recipe, activation: str, sums: GraphTensor, columns: int) -> GraphTensor:
    is_interleaved = activation == "swiglu_oss"
    if not is_interleaved:
        gate, up = recipe.slice(sums, 0, columns // 2), recipe.slice(sums, columns // 2)
    else:
        gate, up = recipe.slice(sums, 0, step=2), recipe.slice(sums, 1, step=2)
        gate = recipe.pointwise("min_op", gate, recipe.scalar(OSS_LIMIT))
        up = recipe.pointwise("relu_fwd", up, relu_lower_clip=-OSS_LIMIT, relu_upper_clip=OSS_LIMIT)
        up = recipe.pointwise("add", up, recipe.scalar(1.0))
    gate = recipe.pointwise("swish_fwd", gate, swish_beta=OSS_BETA if is_interleaved else 1.0)
    return recipe.pointwise("mul", gate, up)


def _checked_out(request: Request, out: Layout | Quantized | None) -> Layout | Quantized:
    wanted = result_of(request)[1]
    if out is not None and isinstance(wanted, Layout):
        have = f"{out.dtype} array" if isinstance(out, Layout) else "Tensor"
        if (have, out.shape) != (f"{wanted.dtype} array", wanted.shape):
            raise Error(
                f"out is a {have} of shape {out.shape};"
                f" expected a {wanted.dtype} array of shape {wanted.shape}"
            )
    return out or wanted


@cache_plans
def plan_matmul(request: Request, out: Layout | Quantized | None) -> Planned | None:
    """None for a result with no elements."""
    shapes = _Shapes(request)
    target = shapes.as_matrices(_checked_out(request, out))
    bias = request.bias and shapes.bias(request.bias)
    residual = request.residual and request.residual.broadcast("residual", shapes.result)
    if not abs(request.alpha) <= float(np.finfo(np.float32).max):
        raise refusal("alpha", request.alpha, "a finite float32")
    if 0 in shapes.result:
        return None

    recipe = Recipe()
    values, zero_count = _add_sums(recipe, request, shapes, bias)
    if request.activation in GATED:
        values = _add_gate(recipe, request.activation, values, shapes.b.shape[-1])
    elif request.activation is not None:
        values = recipe.pointwise(_MODES[request.activation], values)
    if residual is not None:
        added = recipe.declare("residual", shapes.as_matrices(residual))
        values = recipe.pointwise("add", values, added)
    if isinstance(target, Quantized):
        recipe.quantize_into("out", values, target)
    else:
        recipe.declare("out", target, values)
    plan = recipe.compile(request.device, request.engine)
    return Planned(plan, zero_count, _unused_inputs(request, shapes))
