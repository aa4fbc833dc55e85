"""The library's table of formats, as plain values."""

from typing import NamedTuple

from . import _core
from ._checks import refusal

RULES = ("rceil", "floor", "even", "ceil")


class Format(NamedTuple):
    name: str
    element: str
    scale: str
    bits: int
    block_size: int
    has_global_scale: bool

    @property
    def rules(self) -> tuple[str, ...]:
        return RULES[:1] if self.has_global_scale else RULES


_BY_NAME = {
    row.name: Format(*(getattr(row, field) for field in Format._fields)) for row in _core.formats()
}

FORMATS = tuple(_BY_NAME)


def find_format(name: object) -> Format | None:
    row = _core.find_format(name) if isinstance(name, str) and name.isascii() else None
    return None if row is None else _BY_NAME[row.name]


def format_named(argument: str, name: object) -> Format:
    found = find_format(name)
    if found is None:
        raise refusal(argument, name, f"one of mxfp8, {', '.join(FORMATS)}")
    return found
