"""matmul and the linears: from arrays to a request, and from its cached plans to a result."""

import numbers
from typing import Any

from . import _shortcuts
from ._arrays import Array, Kind, dtype_name, inspect_floats, is_tracing, kind_of, require_device
from ._checks import engine_name, one_of, refusal
from ._destination import check_out, finish, new_tensor
from ._formats import RULES, format_named
from ._layout import Layout
from ._matmul_plan import ACTIVATIONS, Request, plan_matmul, result_of
from ._recipe import Quantized
from ._tensor import Tensor


def matmul(
    a: Array | Tensor,
    b: Array | Tensor,
    bias: Array | None = None,
    activation: str | None = None,
    alpha: float = 1,
    residual: Array | None = None,
    out_dtype: object = None,
    out: Array | Tensor | None = None,
    exact: bool = False,
    engine: str | None = None,
) -> Any:
    """activation(alpha * a @ b + bias) + residual, from FP32 sums, rounded once.

    Either operand may be a Tensor, and they broadcast as in NumPy. `activation` is "relu",
    "gelu_tanh", "silu", "swiglu" or "swiglu_oss"; the last two halve the columns. `out_dtype` is a
    dtype, or a format for a quantized result; it defaults to the plain operand's, else float32.
    `exact` forbids routes that accumulate in less than FP32.
    """
    options = (False, None, "rceil", activation, alpha, out_dtype, exact, engine)
    return _call(options, (a, b, None, bias, residual, out))


def linear(
    x: Array | Tensor,
    w: Array | Tensor,
    quantize_input: str | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    alpha: float = 1,
    residual: Array | None = None,
    out_dtype: object = None,
    out: Array | Tensor | None = None,
    exact: bool = False,
    engine: str | None = None,
    *,
    input_rule: str = "rceil",
) -> Any:
    """x @ w.T for x [..., K] and w [N, K], with matmul's options.

    `quantize_input` names a format to which x is quantized first by `input_rule`, in the same plan.
    """
    options = (True, quantize_input, input_rule, activation, alpha, out_dtype, exact, engine)
    return _call(options, (x, w, None, bias, residual, out))


def grouped_linear(
    x: Array | Tensor,
    w: Array | Tensor,
    offsets: Array,
    quantize_input: str | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    alpha: float = 1,
    residual: Array | None = None,
    out_dtype: object = None,
    out: Array | Tensor | None = None,
    exact: bool = False,
    engine: str | None = None,
    *,
    input_rule: str = "rceil",
) -> Any:
    """linear for a mixture of experts: x [M, K] is sorted by expert, and w is [E, N, K].

    `offsets` is int32 [E], on the same device: each expert's end row. `bias` is [E, N] or [N]. Rows
    after the last end have no expert and no bias, and their sums are zero.
    """
    if offsets is None:
        raise refusal("offsets", offsets, "an int32 array")
    options = (True, quantize_input, input_rule, activation, alpha, out_dtype, exact, engine)
    return _call(options, (x, w, offsets, bias, residual, out))


def _call(options: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    if is_tracing():
        from .torch import _tracing

        return _tracing.multiply(options, arrays)
    return _shortcuts.call(_run, options, arrays)


class _Arguments:
    """Gathers the addresses of one call, in the order in which its graph declares them."""

    def __init__(self) -> None:
        self.addresses: list[int] = []
        self.buffers: list[Array] = []  # The last Tensor's.
        self._alive: list[list[Array]] = []

    def add(
        self, name: str, value: Any, device: int | None, is_weights: bool = False
    ) -> tuple[Kind, Layout | Quantized]:
        if not isinstance(value, Tensor):
            kind, layout, address = inspect_floats(name, value, device)
            self.addresses.append(address)
            return kind, layout
        if device is not None:
            require_device(name, value._kind, device)
        self.buffers = value._buffers()
        self._alive.append(self.buffers)
        self.addresses += map(value._kind.address, self.buffers)
        if is_weights and (fold := value._current_fold()) is not None:
            self.addresses.append(value._kind.address(fold.table))
            return value._kind, fold.layout
        return value._kind, value._layout

    def add_plain(self, name: str, value: Array | None, device: int) -> Layout | None:
        if value is None:
            return None
        _, layout, address = inspect_floats(name, value, device)
        self.addresses.append(address)
        return layout

    def add_offsets(self, offsets: Array, device: int) -> Layout:
        kind = kind_of("offsets", offsets)
        require_device("offsets", kind, device)
        self.addresses.append(kind.address(offsets))
        return kind.layout("offsets", offsets)


def _run(options: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    is_linear, quantize_input, input_rule, activation, alpha, out_dtype, exact, engine = options
    a, b, offsets, bias, residual, out = arrays
    arguments = _Arguments()
    kind, a_layout = arguments.add("x" if is_linear else "a", a, None)
    device = kind.device
    _, b_layout = arguments.add("w" if is_linear else "b", b, device, is_weights=True)
    operand_count = len(arguments.addresses)
    offsets_layout = None if offsets is None else arguments.add_offsets(offsets, device)
    bias_layout = arguments.add_plain("bias", bias, device)
    product_count = len(arguments.addresses)
    residual_layout = arguments.add_plain("residual", residual, device)
    if type(alpha) not in (int, float) and not isinstance(alpha, numbers.Real):
        raise refusal("alpha", alpha, "a number")
    if exact is not True and exact is not False:
        raise refusal("exact", exact, "True or False")

    out_kind, out_layout = (kind, None) if out is None else arguments.add("out", out, device)
    if out_dtype is None and out is not None:
        out_dtype = out.format if isinstance(out, Tensor) else out.dtype
    input_format = (
        None if quantize_input is None else format_named("quantize_input", quantize_input)
    )
    if input_format is None and input_rule != RULES[0]:
        raise refusal("input_rule", input_rule, f"{RULES[0]!r}, since there is no quantize_input")
    request = Request(
        a_layout,
        b_layout,
        is_linear,
        offsets_layout,
        input_format,
        one_of("input_rule", input_rule, input_format.rules if input_format else RULES[:1]),
        bias_layout,
        None if activation is None else one_of("activation", activation, ACTIVATIONS),
        alpha,
        residual_layout,
        None if out_dtype is None else dtype_name(out_dtype),
        exact,
        device,
        engine_name(engine),
    )
    form, wanted = result_of(request)
    is_new = out is None
    if form is not None and isinstance(wanted, Quantized):
        if out is None:
            out = new_tensor(kind, form, wanted)
            _, out_layout = arguments.add("out", out, device)
        check_out(out, form, wanted, device)
    elif out is not None and not isinstance(out, Tensor):
        out_kind.before_write("out", out)

    planned = plan_matmul(request, out_layout)
    addresses = arguments.addresses
    if out is None and isinstance(wanted, Layout):
        out = kind.empty(wanted.dtype, wanted.shape)
        addresses.append(kind.address(out))
    if planned is None:
        return out
    if planned.zero_count > 0:
        zero = kind.full((), 0)
        zeros = [kind.address(zero)] * planned.zero_count
        unused = {"none": 0, "operands": operand_count, "all": product_count}[planned.unused_inputs]
        addresses[:product_count] = [*addresses[unused:product_count], *zeros]
    else:
        _shortcuts.remember(_run, options, arrays, planned.plan, kind, out if is_new else None)
    planned.plan.run(kind, addresses)
    return out if form is None else finish(out, arguments.buffers)
