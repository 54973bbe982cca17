"""Shows how far a long import has got, on stderr. A short one shows nothing."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from stepscope import words

QUIET_SECONDS = 1.0
TERMINAL_SECONDS = 0.2
LOG_SECONDS = 5.0

# Takes what is being done, and the share of it that is.
Progress = Callable[[str, float], None]


class ProgressLine:
    def __init__(self) -> None:
        self._due = time.monotonic() + QUIET_SECONDS
        self._is_terminal = sys.stderr.isatty()
        self._width = 0

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._overwrite("")

    def __call__(self, task: str, share: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (TERMINAL_SECONDS if self._is_terminal else LOG_SECONDS)
            text = words.printable(f"{task[:70]}: {share:.0%}")
            if self._is_terminal:
                self._overwrite(text)
            else:
                print(text, file=sys.stderr, flush=True)

    def _overwrite(self, text: str) -> None:
        print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(text)
