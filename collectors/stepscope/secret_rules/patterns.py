"""Patterns that are compiled on first use. Each recorded process loads them, and needs few."""

from __future__ import annotations

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, source: str, flags: int) -> None:
        self._source = source
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        method = getattr(re.compile(self._source, self._flags), name)
        setattr(self, name, method)
        return method


def lazy(source: str, flags: int = 0) -> re.Pattern[str]:
    """Returns what `re.compile` would."""
    return cast("re.Pattern[str]", _LazyPattern(source, flags))
