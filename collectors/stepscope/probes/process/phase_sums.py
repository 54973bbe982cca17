"""Sums up short phases that come thousands of times a minute, as off-policy updates do."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from stepscope.rules import PHASE_SUM_SECONDS

# An occurrence keeps a row of its own where a reader may want to place it: if it is long, or this
# many times the usual and more than the scheduler's noise.
LONG_NS = 100_000_000
SLOW_FACTOR = 3
MIN_SLOW_NS = 5_000_000
# Occurrences over which the usual duration follows a change.
USUAL_OVER = 16

# Writes a row from its name, start, end, value and depth.
Write = Callable[[int, int, int, float, int], None]


@dataclass
class _Sum:
    usual: float
    start: int = 0
    total: int = 0
    count: int = 0


class PhaseSums:
    """Writes a row a second for each phase. It lasts their total, and its value is their number."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._sums: dict[tuple[int, int], _Sum] = {}

    def add(self, name: int, start: int, end: int, depth: int) -> None:
        key, duration = (name, depth), end - start
        own = self._sums.get(key)
        if own is None:
            # The first stays by itself: it may be a warm-up, and shows whether the phase has calls.
            self._sums[key] = _Sum(duration)
            self._write(name, start, end, math.nan, depth)
            return
        is_slow = duration >= min(LONG_NS, max(MIN_SLOW_NS, SLOW_FACTOR * own.usual))
        own.usual += (min(duration, SLOW_FACTOR * own.usual + 1) - own.usual) / USUAL_OVER
        if is_slow or end - own.start > PHASE_SUM_SECONDS * 1e9:
            self._flush(key)
        if is_slow:
            self._write(name, start, end, math.nan, depth)
        else:
            own.start = own.start if own.count else start
            own.total += duration
            own.count += 1

    def flush(self) -> None:
        for key in list(self._sums):
            self._flush(key)

    def _flush(self, key: tuple[int, int]) -> None:
        own = self._sums[key]
        if own.count:
            self._write(key[0], own.start, own.start + own.total, own.count, key[1])
            own.total = own.count = 0
