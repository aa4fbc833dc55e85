from typing import Any

from . import _shortcuts
from ._arrays import Array, inspect_floats, is_tracing
from ._checks import axis_of, engine_name, one_of, refusal
from ._destination import check_out, finish, new_tensor
from ._formats import format_named
from ._layout import Layout, dense
from ._plan import Plan
from ._recipe import Quantized, Recipe, cache_plans, quantized_layout
from ._swizzle import LAYOUTS
from ._tensor import Tensor, as_global_scale

_new_layout = cache_plans(quantized_layout)


def quantize(
    x: Array,
    format: str,
    axis: int = -1,
    rule: str = "rceil",
    global_scale: Any = None,
    out: Tensor | None = None,
    *,
    scale_layout: str | None = None,
    engine: str | None = None,
) -> Tensor:
    """Quantizes x in blocks along `axis`, rounding to nearest even.

    `rule` picks each E8M0 scale: "rceil" (the smallest that clips nothing), "floor" (OCP 1.0),
    "even" or "ceil". NVFP4's `global_scale` is found for the whole tensor (None) or for each row
    ("row"), or is given as a number or a float32 array. `scale_layout` is "plain" or "swizzled",
    and defaults to that of `out`, else to "plain".
    """
    options = (format, axis, rule, scale_layout, engine)
    result: Tensor
    if is_tracing():
        from .torch import _tracing

        result = _tracing.quantize(x, options, global_scale, out)
    elif global_scale is None or isinstance(global_scale, str):
        result = _shortcuts.call(_quantize, (*options, global_scale), (x, out))
    else:
        result = _quantize((*options, global_scale), (x, out))
    return result


def _quantize(options: tuple[Any, ...], arrays: tuple[Array, Tensor | None]) -> Tensor:
    (format, axis, rule, scale_layout, engine, global_scale), (x, out) = options, arrays
    form = format_named("format", format)
    kind, layout, address = inspect_floats("x", x)
    axis = axis_of(axis, layout.shape)
    one_of("rule", rule, form.rules)

    per_row = isinstance(global_scale, str)
    if per_row and not (global_scale == "row" and form.has_global_scale):
        expected = "None, 'row' or a number" if form.has_global_scale else f"None for {form.name}"
        raise refusal("global_scale", global_scale, expected)
    if scale_layout is None:
        scale_layout = out.scale_layout if isinstance(out, Tensor) else "plain"
    one_of("scale_layout", scale_layout, LAYOUTS)
    wanted = _new_layout("x", form, layout.shape, axis, per_row, scale_layout)
    given, given_layout = None, None
    if global_scale is not None and not per_row:
        given = as_global_scale(global_scale, kind, form, layout.shape, axis)
        given_layout = kind.layout("global_scale", given).with_rank(len(layout.shape))
        wanted = wanted._replace(global_scale=dense("float32", given_layout.shape))
        per_row = given.ndim > 0

    if out is None:
        result = new_tensor(kind, form, wanted, per_row)
    else:
        result = check_out(out, form, wanted, kind.device)
        one_of("scale_layout", scale_layout, [out.scale_layout])
    buffers, target = result._buffers(), result._layout
    addresses = [address, *map(result._kind.address, buffers)]
    if given is not None:
        # The plan reads the caller's scale, and the result gets a copy.
        if global_scale is not buffers[-1]:
            buffers[-1], addresses[-1] = given, kind.address(given)
        target = target._replace(global_scale=given_layout)
    plan = _plan(layout, target, rule, given is not None, kind.device, engine_name(engine))
    if plan is not None:
        plan.run(kind, addresses)
        if given is None:
            new = result if out is None else None
            _shortcuts.remember(_quantize, options, arrays, plan, kind, new)
    return finish(result, buffers)


@cache_plans
def _plan(
    x: Layout, target: Quantized, rule: str, global_is_given: bool, device: int, engine: str | None
) -> Plan | None:
    if 0 in x.shape:
        return None
    recipe = Recipe()
    values = recipe.declare("x", x)
    recipe.quantize_into("out", values, target, rule=rule, global_is_given=global_is_given)
    return recipe.compile(device, engine)
