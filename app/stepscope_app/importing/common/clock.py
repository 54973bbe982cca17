"""Gives the facts of one file their times, from whatever the file says about time."""

from __future__ import annotations

import math
from typing import NamedTuple

from stepscope_app.importing.common.facts import Row
from stepscope_app.importing.common.writer import LAST_SECOND

# Larger figures are garbage, and would overflow a row.
MAX_SECONDS = 1e9
MAX_COUNT = 1e18


class Lap(NamedTuple):
    """One iteration. None is unknown."""

    number: int
    seconds: float | None
    steps: int | None
    is_restart: bool


class Clock:
    """`now` counts from `origin` until the first stamp, and from then on follows the stamps."""

    def __init__(self, origin: float = 0.0) -> None:
        self.now = origin
        self.origin: float | None = None  # what it should have been, known from the first stamp
        self.is_timed = False
        self.iterations = 0
        self.steps: int | None = None
        self.episodes: int | None = None
        self._given = origin
        self._base: float | None = origin  # when the elapsed time was 0
        self._elapsed: float | None = None
        self._counters: dict[str, float] = {}
        self._first_steps: float | None = None
        self._lap_began: float | None = None

    def stamp(self, stamp: float | None, spent: float = 0.0) -> None:
        """`spent` is how long the run is known to have lasted by then."""
        if stamp is not None and 0 <= stamp < LAST_SECOND:
            if self.origin is None:
                self.origin = stamp - max(self.now - self._given, spent)
                self._base = None if self._elapsed is None else stamp - self._elapsed
            self.now, self.is_timed = stamp, True

    def begin(self, stamp: float | None) -> None:
        self.stamp(stamp)
        self._base = self._lap_began = self.now
        self._elapsed = None

    def elapse(self, elapsed: float) -> bool:
        """Whether the count has begun again, after a pause of unknown length."""
        is_restart = self._elapsed is not None and elapsed < self._elapsed
        if is_restart:
            self._base = self.now
        elif self._base is None or self._base + elapsed < self.now:
            self._base = self.now - elapsed
        self._elapsed, self.is_timed = elapsed, True
        self.now = min(self._base + elapsed, LAST_SECOND)
        return is_restart

    def row(self, row: Row) -> Lap | None:
        """Move on to the row's time. If it ends an iteration, describe that."""
        meant = row.framework.meanings(row.values) if row.framework else {}
        meant = {role: value for role, value in meant.items() if 0 <= value < MAX_COUNT}
        if row.steps is not None and row.steps >= 0:
            meant.setdefault("steps", row.steps)
        if not row.is_iteration:
            self.stamp(row.stamp)
            return None
        is_restart = self._restarts(meant)
        seconds = self._move(meant, meant.get("stamp", row.stamp), is_restart)
        steps = self._count_steps(meant)
        self.iterations += 1
        self.episodes = int(meant["episodes"]) if "episodes" in meant else self.episodes
        self._counters |= meant
        return Lap(int(meant.get("iteration", self.iterations)), seconds, steps, is_restart)

    def _restarts(self, meant: dict[str, float]) -> bool:
        counters = {"iteration", "restarts", "steps", "elapsed"} & meant.keys()
        return any(meant[role] < self._counters.get(role, 0) for role in counters)

    def _move(self, meant: dict[str, float], stamp: float | None, is_restart: bool) -> float | None:
        seconds, elapsed = (
            meant[role] if meant.get(role, MAX_SECONDS) < MAX_SECONDS else None
            for role in ("duration", "elapsed")
        )
        if seconds is None and elapsed is not None:
            before = self._counters.get("elapsed")
            if before is not None and elapsed >= before and not is_restart:
                seconds = None if _is_lost_in_rounding(before, elapsed) else elapsed - before
            elif meant.get("iteration", 2) <= 1:
                seconds = elapsed
        if stamp is not None:
            self.stamp(stamp, elapsed or seconds or 0.0)
            if seconds is None and self._lap_began is not None and not is_restart:
                seconds = self.now - self._lap_began if self.now >= self._lap_began else None
            self._lap_began = self.now
        elif elapsed is not None:
            self.elapse(elapsed)
        elif seconds is not None:
            self.now, self.is_timed = min(self.now + seconds, LAST_SECOND), True
        return seconds

    def _count_steps(self, meant: dict[str, float]) -> int | None:
        steps = meant.get("new_steps")
        if steps is None and "steps" in meant:
            count, before = meant["steps"], self._counters.get("steps")
            if before is None:
                # In an excerpt, the first count also holds the iterations before it.
                self._first_steps, self.steps = count, int(count)
                return int(count) if meant.get("iteration", 1) <= 1 else None
            if count >= before:
                steps = count - before
            elif count <= 2 * (self._first_steps or 0):  # Not from a checkpoint, but afresh.
                steps = count
        if steps is not None:
            self.steps = (self.steps or 0) + int(steps)
        return None if steps is None else int(steps)


def _is_lost_in_rounding(before: float, elapsed: float) -> bool:
    """Some consoles print three digits, as in 1.23e+04, which hides all but a long stall."""
    if before < 1000 or any(float(f"{one:.3g}") != one for one in (before, elapsed)):
        return False
    return bool(elapsed - before <= 2 * 10 ** (math.floor(math.log10(elapsed)) - 2))
