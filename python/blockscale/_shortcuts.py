"""Calls that were made before run from native code, without their checks.

`call(function, options, arrays)` is `function(options, arrays)`, until that has used `remember`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _core
from ._arrays import CPU, Kind, TorchKind, dtype_name, kind_of
from ._plan import Plan, recording

_known = _core.Shortcuts(np.ndarray, recording)
call = _known.call
clear = _known.clear
watch_tensors = _known.watch_tensors


def remember(
    function: Callable[..., Any],
    options: tuple[Any, ...],
    arrays: tuple[Any, ...],
    plan: Plan,
    kind: Kind,
    result: Any,
) -> None:
    """`result` is the call's new one, or None if it went into the last array, a plain one."""
    if isinstance(kind, TorchKind):
        torch = sys.modules["torch"]
        _known.watch_torch(torch.Tensor, None if kind.device == CPU else torch._C._cuda_getDevice)
    new_result: Callable[[], Any] | None = None
    if hasattr(result, "_blank"):
        new_result = result._blank()
    elif result is not None:
        new_result = kind.maker(dtype_name(result.dtype), tuple(result.shape))
    out_kind = kind_of("out", arrays[-1]) if result is None else kind
    shortcut = _core.Shortcut(
        plan._core,
        kind.stream,
        kind.maker("uint8", (plan.workspace_size,)) if plan.workspace_size else None,
        new_result,
        functools.partial(out_kind.before_write, "out"),
    )
    _known.remember(function, options, arrays, shortcut)
