"""Text for a terminal."""

import json
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def print_table(rows: Sequence[Sequence[str]], aligns: str) -> None:
    """`aligns` has < or > for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, aligns, widths, strict=False)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in columns).rstrip())


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1))
