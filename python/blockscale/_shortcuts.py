"""Calls that were made before. Their checks and plans depend only on the arguments' signatures."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import NUMPY, Array, Kind, dtype_name, kind_of
from ._layout import ALIGNMENT
from ._plan import Plan
from ._tensor import Tensor

_MOST = 1024


class Shortcut(NamedTuple):
    """The plan takes the arrays' addresses in order, and then those of a new result, if any."""

    plan: Plan
    kind: Kind
    new_result: Callable[[], Array | Tensor] | None

    def run(self, addresses: list[int], out: Array | None) -> Any:
        plan, kind, new_result = self
        if new_result is None:
            kind_of("out", out).before_write("out", out)
        elif type(out := new_result()) is Tensor:
            out._sign(addresses, False)
        else:
            addresses.append(kind.address(out))
        plan.run(kind, addresses)
        return out


known: dict[Hashable, Shortcut] = {}


def find(key: Hashable) -> Shortcut | None:
    try:
        return known.get(key)
    except TypeError:  # An option that cannot be hashed, and that the usual path refuses.
        return None


def remember(key: Hashable, plan: Plan, kind: Kind, result: Array | Tensor | None) -> None:
    """`result` is the call's new one, or None if it went into a plain `out`."""
    if key is None:
        return
    new_result: Callable[[], Array | Tensor] | None = None
    if isinstance(result, Tensor):
        new_result = result._blank()
    elif result is not None:
        new_result = functools.partial(kind.empty, dtype_name(result.dtype), tuple(result.shape))
    if len(known) >= _MOST:
        known.clear()
    with contextlib.suppress(TypeError):
        known[key] = Shortcut(plan, kind, new_result)


def key_of(options: object, arrays: Sequence[Any], addresses: list[int]) -> Hashable:
    """None unless all is usual. It gathers the addresses of `arrays`, whose second is weights."""
    torch = sys.modules.get("torch")
    key = [options]
    try:
        for value in arrays:
            if value is None:
                key.append(None)
            elif type(value) is Tensor:
                key.append(value._sign(addresses, len(key) == 2))
            elif torch is not None and isinstance(value, torch.Tensor):
                address = value.data_ptr()
                addresses.append(address)
                place = (value.device, address % ALIGNMENT, value.is_neg())
                key.append((value.dtype, value.shape, value.stride(), place))
            elif type(value) is np.ndarray:
                addresses.append(NUMPY.address(value))
                key.append((value.dtype, value.shape, value.strides))
            else:
                return None
    except RuntimeError:  # A PyTorch array that is not dense.
        return None
    return tuple(key)
