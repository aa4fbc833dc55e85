import argparse
import collections
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._checkpoints import recoding, roles
from .._checkpoints.entries import Entry, fault
from .._checkpoints.opening import Checkpoint
from .._core import Error
from .._tensor import Tensor
from .output import print_json, print_table, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a safetensors file, a folder or a GGUF file")
    parser.add_argument(
        "--against",
        "--original",
        type=Path,
        metavar="ORIGINAL",
        help="measure each quantized tensor's error against this checkpoint",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _described(name: str, entry: Entry) -> dict[str, Any]:
    like = entry.like
    is_tensor = isinstance(like, Tensor)
    return {
        "name": name,
        "format": like.format if is_tensor else like.dtype.name,
        "shape": like.shape,
        "block": like.block if is_tensor else None,
        "bytes": like.nbytes,
        "layout": entry.layout or None,
    }


def _errors(values: Entry, original: Array) -> dict[str, float]:
    squares, wanted_squares, largest, row = 0.0, 0.0, np.float32(0), 0
    for piece in values.pieces():
        wanted = original[row : (row := row + len(piece))].astype(np.float64).ravel()
        difference = piece.ravel() - wanted
        squares += float(difference @ difference)
        wanted_squares += float(wanted @ wanted)
        largest = np.maximum(largest, np.abs(difference).max(initial=0))
    relative = math.sqrt(squares / wanted_squares) if wanted_squares else squares and math.inf
    return {"relative_error": relative, "largest_error": float(largest)}


def _compared(
    checkpoint: Checkpoint, original: Checkpoint
) -> Iterator[tuple[str, dict[str, float]]]:
    ours, theirs = (recoding.dequantized(each, "float32") for each in (checkpoint, original))
    for name, entry in checkpoint.entries.items():
        if not entry.layout:
            continue
        values, other = ours[roles.plain_name(name)], theirs.get(roles.plain_name(name))
        if other is None or other.like.shape != values.like.shape:
            problem = "is missing" if other is None else f"has shape {other.like.shape}"
            raise fault(original.path, name, f"{problem}; expected shape {values.like.shape}")
        with np.errstate(all="ignore"):
            errors = _errors(values, other.read())
        yield name, errors
        for each in (checkpoint, original):
            each.mappings.release_pages()


def _cells(row: dict[str, Any], has_errors: bool) -> list[str]:
    block = "x".join(map(str, row["block"][-2:])) if row["block"] else ""
    cells = [
        row["name"],
        row["format"],
        "x".join(map(str, row["shape"])),
        block,
        size_text(row["bytes"]),
        row["layout"] or "",
    ]
    if "relative_error" in row:
        return [*cells, f"{row['relative_error']:.2%}", f"{row['largest_error']:.3g}"]
    return cells + [""] * (2 * has_errors)


def run(options: argparse.Namespace) -> None:
    """List a checkpoint's tensors, with their formats, sizes and errors."""
    checkpoint = Checkpoint(options.checkpoint)
    rows = {name: _described(name, checkpoint.entries[name]) for name in sorted(checkpoint.entries)}
    has_errors = options.against is not None
    if has_errors and not any(entry.layout for entry in checkpoint.entries.values()):
        raise Error(
            f"{options.checkpoint}: nothing in it is quantized; --against takes the original"
        )
    for name, errors in _compared(checkpoint, Checkpoint(options.against)) if has_errors else ():
        rows[name] |= errors
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in rows.values():
        totals[row["format"]].update(
            tensors=1, elements=math.prod(row["shape"]), bytes=row["bytes"]
        )
    if options.json:
        print_json({"tensors": list(rows.values()), "totals": totals})
        return
    titles = [
        "tensor",
        "format",
        "shape",
        "block",
        "size",
        "layout",
        *["RMS error", "largest"] * has_errors,
    ]
    print_table([titles, *(_cells(row, has_errors) for row in rows.values())], "<<<<><>>")
    print()
    for name, total in totals.items():
        bits = 8 * total["bytes"] / max(total["elements"], 1)
        size = size_text(total["bytes"])
        print(f"{name}: {total['tensors']} tensors, {size}, {bits:.2f} bits an element")
