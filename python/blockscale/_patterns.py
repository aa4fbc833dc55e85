"""Choosing layers by name."""

import fnmatch
from collections.abc import Iterable

from ._checks import refusal


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


class NamePatterns:
    """Names or globs. Each matches any run of a dotted name's parts."""

    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        self._patterns = list(patterns or ()) if is_list or patterns is None else [patterns]

    def match(self, name: str) -> bool:
        return any(_matches(name, str(pattern)) for pattern in self._patterns)

    def require_use(self, argument: str, names: list[str]) -> None:
        """A misspelt pattern would pass unseen."""
        for pattern in self._patterns:
            if not isinstance(pattern, str) or not any(_matches(name, pattern) for name in names):
                raise refusal(argument, pattern, "a name or a glob that matches a layer")
