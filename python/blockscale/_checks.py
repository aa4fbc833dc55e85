"""Checks on arguments that are not arrays."""

import operator
import os
import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ._core import Error


def refusal(name: str, value: object, expected: str) -> Error:
    return Error(f"{name} is {reprlib.repr(value)}; expected {expected}")


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise refusal(name, value, "an integer") from None
    if not -(1 << bits - 1) <= result < 1 << bits - 1:
        raise refusal(name, value, f"an integer of {bits} bits")
    return result


def integers(name: str, values: Any, bits: int = 64) -> tuple[int, ...]:
    """One integer, or a list of them."""
    items = values if isinstance(values, (tuple, list)) else [values]
    return tuple(integer(name, item, bits) for item in items)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, value, f"one of {', '.join(choices)}")
    return value


def axis_of(axis: object, shape: tuple[int, ...]) -> int:
    """The non-negative form of an axis."""
    index = integer("axis", axis)
    if not -len(shape) <= index < len(shape):
        raise refusal("axis", axis, f"an axis of shape {shape}")
    return index % len(shape)


def path_of(name: str, value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "\0" in str(value):
        raise refusal(name, value, "a path")
    return Path(value).expanduser()


def engine_name(engine: object) -> str | None:
    if engine is not None and not isinstance(engine, str):
        raise refusal("engine", engine, "None or an engine's name")
    return engine
