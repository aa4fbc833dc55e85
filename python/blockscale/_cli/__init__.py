"""The blockscale command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .._core import Error, version
from . import bench, convert, explain, inspect
from .output import printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="blockscale", description="Block-scaled checkpoints, graphs and their speed."
    )
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, add_arguments, run in (
        ("quantize", convert.add_quantize_arguments, convert.quantize),
        ("dequantize", convert.add_dequantize_arguments, convert.dequantize),
        ("inspect", inspect.add_arguments, inspect.run),
        ("explain", explain.add_arguments, explain.run),
        ("bench", bench.add_arguments, bench.run),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        add_arguments(command)
    options = parser.parse_args(arguments)
    # As an exception, so that a partial output is removed.
    old_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError, MemoryError) as error:
        print(f"blockscale: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, old_handler)
    return 0
