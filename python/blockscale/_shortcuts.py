"""Calls that were made before run from native code, without their checks.

`call(function, options, arrays)` is `function(options, arrays)`, until that has used `remember`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _core
from ._arrays import CPU, Kind, dtype_name, kind_of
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
    """`result` is the call's new one, or None if it went into the last array."""
    torch = sys.modules.get("torch")
    allocator: tuple[Any, Any] = (None, None)
    if torch is not None and kind.device != CPU and kind.device == torch.cuda.current_device():
        native = torch._C
        _known.watch_torch(torch.Tensor, native._cuda_getDevice)
        allocator = (
            native._cuda_cudaCachingAllocator_raw_alloc,
            native._cuda_cudaCachingAllocator_raw_delete,
        )
    elif plan.workspace_size > 0:
        return
    elif torch is not None:
        _known.watch_torch(torch.Tensor, None)
    new_result: Callable[[], Any] | None = None
    if hasattr(result, "_blank"):
        new_result = result._blank()
    elif result is not None:
        new_result = kind.maker(dtype_name(result.dtype), tuple(result.shape))
    out = arrays[-1]
    before_write = getattr(type(out), "_before_write", None) or functools.partial(
        (kind_of("out", out) if result is None else kind).before_write, "out"
    )
    shortcut = _core.Shortcut(plan._core, kind.stream, *allocator, new_result, before_write)
    _known.remember(function, options, arrays, shortcut)
