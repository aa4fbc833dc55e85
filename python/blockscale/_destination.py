"""Where a quantized result goes: a new Tensor, or the caller's `out`."""

from ._arrays import Array, Kind, require_device, type_name
from ._core import Error
from ._formats import Format
from ._recipe import Quantized
from ._tensor import Tensor


def check_out(out: object, form: Format, wanted: Quantized, device: int) -> Tensor:
    """Checks that `out` can take a result whose layout, if it were new, would be `wanted`."""
    if not isinstance(out, Tensor):
        raise Error(f"out is of type {type_name(out)}; expected a {form.name} Tensor")
    require_device("out", out._kind, device)

    def traits(name: str, layout: Quantized) -> dict[str, object]:
        global_shape = layout.global_scale and layout.global_scale.shape
        return {
            "format": name,
            "shape": layout.shape,
            "block": layout.block,
            "scale type": layout.scales.dtype,
            "global scale shape": global_shape,
        }

    have = traits(out.format, out._layout)
    for trait, value in traits(form.name, wanted).items():
        if have[trait] != value:
            raise Error(f"out has {trait} {have[trait]}; expected {value}")
    if wanted.block[out.axis] == 1:
        raise Error(f"out is packed along axis {out.axis}; expected the blocked axis")
    out._before_write()
    return out


def new_tensor(kind: Kind, form: Format, layout: Quantized, per_row: bool = False) -> Tensor:
    global_scale = None
    if layout.global_scale is not None:
        shape = layout.global_scale.shape if per_row else ()
        # With no elements no plan runs, and the scale is that of an all-zero tensor.
        global_scale = kind.full(shape, 1) if 0 in layout.shape else kind.empty("float32", shape)
    return Tensor._empty(kind, form, layout, global_scale)


def finish(out: Tensor, buffers: list[Array]) -> Tensor:
    """Moves into `out` whatever a plan wrote to, or read from, other buffers than its own."""
    for own, used in zip((out.data, out.scales, out.global_scale), buffers, strict=False):
        if own is not None and own is not used:
            own[...] = out._kind.adopt(used)
    return out
