import argparse
import collections
import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from tqdm import tqdm

from .._checkpoints import converting, recoding
from .._checkpoints.entries import Entry
from .._checkpoints.opening import Checkpoint
from .._checks import one_of
from .._core import Error
from .._formats import FORMATS, RULES, format_named
from .._patterns import NamePatterns
from .output import printable, size_text


def _add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a safetensors file, a folder or a GGUF file")
    parser.add_argument("output", help="a folder for a folder, or a safetensors file")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("-q", "--quiet", action="store_true", help="no progress bar or summary")


def add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    _add_paths(parser)
    parser.add_argument(
        "--format", default="mxfp4", help=f"mxfp8, {', '.join(FORMATS)}; default: mxfp4"
    )
    parser.add_argument("--rule", choices=RULES, default="rceil", help="default: rceil")
    for name, text in (
        ("--skip", "also leave the tensors that this name or glob matches"),
        ("--include", "quantize these embeddings, heads or routers too"),
    ):
        parser.add_argument(name, action="append", metavar="PATTERN", help=f"{text}; repeatable")


def add_dequantize_arguments(parser: argparse.ArgumentParser) -> None:
    _add_paths(parser)
    types = ("bfloat16", "float16", "float32")
    parser.add_argument("--dtype", choices=types, default=types[0], help="default: bfloat16")


def _total(entries: Mapping[str, Entry]) -> int:
    return sum(entry.like.nbytes for entry in entries.values())


def _write(
    options: argparse.Namespace, checkpoint: Checkpoint, entries: Mapping[str, Entry]
) -> str:
    output = Path(options.output)
    if options.output.endswith("/") and not checkpoint.path.is_dir():
        raise Error(f"{options.output}: it names a folder, but a file as input gives a file")
    with contextlib.ExitStack() as stack:

        def start() -> Callable[[str], object]:
            bar = stack.enter_context(
                tqdm(total=_total(entries), unit="B", unit_scale=True, disable=options.quiet)
            )
            return lambda name: bar.update(entries[name].like.nbytes)

        converting.convert(checkpoint, entries, output, options.force, start)
    changed = sum(entry is not checkpoint.entries.get(name) for name, entry in entries.items())
    sizes = f"{size_text(_total(checkpoint.entries))} to {size_text(_total(entries))}"
    lines = [f"{output}: {options.run.__name__}d {changed} of {len(entries)} tensors, {sizes}"]
    if names := converting.left_out(checkpoint, output):
        lines.append(f"not copied: {', '.join(names)}")
    return "\n".join(map(printable, lines))


def quantize(options: argparse.Namespace) -> None:
    """Quantize a checkpoint's linear layers, a tensor at a time."""
    form = format_named("--format", options.format)
    one_of("--rule", options.rule, form.rules)
    checkpoint = Checkpoint(options.input)
    patterns = NamePatterns(options.skip), NamePatterns(options.include)
    entries, kept = recoding.quantized(checkpoint, form, options.rule, *patterns)
    summary = _write(options, checkpoint, entries)
    if options.quiet:
        return
    print(summary)
    by_reason = collections.defaultdict(list)
    for name, reason in kept.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        print(printable(f"kept {', '.join(names[:3])}{more}: {reason}"))


def dequantize(options: argparse.Namespace) -> None:
    """Widen a checkpoint's quantized tensors, a tensor at a time."""
    checkpoint = Checkpoint(options.input)
    summary = _write(options, checkpoint, recoding.dequantized(checkpoint, options.dtype))
    if not options.quiet:
        print(summary)
