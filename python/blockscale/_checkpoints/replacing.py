"""Files and folders that appear whole under their names, or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


def _hidden_beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.{ending}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A free name, whose file or flat folder takes the place of `path` if the block ends well."""
    partial = _hidden_beside(path, "partial")
    try:
        yield partial
        for each in [*(partial.iterdir() if partial.is_dir() else ()), partial]:
            _flush(each)
        if path.exists() and not path.is_symlink():
            shutil.copymode(path, partial)
        if partial.is_dir() and path.is_dir():
            old = path.rename(_hidden_beside(path, "old"))
            partial.rename(path)
            shutil.rmtree(old)
        else:
            partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)
