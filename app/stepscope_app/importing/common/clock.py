"""Gives the entries of one file their times, from whatever the file says about time."""

from __future__ import annotations

import math
from typing import NamedTuple

from stepscope_app.importing.common.entries import Row
from stepscope_app.importing.common.writer import MAX_TIMESTAMP

# Larger figures are garbage, and would overflow a row.
MAX_SECONDS = 1e9
MAX_COUNT = 1e18


class Iteration(NamedTuple):
    """One iteration. None is unknown."""

    number: int
    seconds: float | None
    steps: int | None
    is_restart: bool


class Clock:
    """The time and counters of a file. `now` runs from `origin` until timestamps take over."""

    def __init__(self, origin: float = 0.0) -> None:
        self.now = origin
        self.origin: float | None = None  # the true one, known from the first timestamp
        self.is_timed = False
        self.iterations = 0
        self.steps: int | None = None
        self.episodes: int | None = None
        self._assumed_origin = origin
        self._base: float | None = origin  # when the elapsed time was 0
        self._elapsed: float | None = None
        self._counters: dict[str, float] = {}
        self._first_steps: float | None = None
        self._iteration_began: float | None = None

    def set_time(self, timestamp: float | None, spent: float = 0.0) -> None:
        """Moves to a timestamp. `spent` is how long the run is known to have lasted by then."""
        if timestamp is not None and 0 <= timestamp < MAX_TIMESTAMP:
            if self.origin is None:
                self.origin = timestamp - max(self.now - self._assumed_origin, spent)
                self._base = None if self._elapsed is None else timestamp - self._elapsed
            self.now, self.is_timed = timestamp, True

    def start(self, timestamp: float | None) -> None:
        self.set_time(timestamp)
        self._base = self._iteration_began = self.now
        self._elapsed = None

    def set_elapsed(self, elapsed: float) -> bool:
        """Moves to a time since the start. Returns whether that count has begun again."""
        is_restart = self._elapsed is not None and elapsed < self._elapsed
        if is_restart:
            self._base = self.now
        elif self._base is None or self._base + elapsed < self.now:
            self._base = self.now - elapsed
        self._elapsed, self.is_timed = elapsed, True
        self.now = min(self._base + elapsed, MAX_TIMESTAMP)
        return is_restart

    def add_row(self, row: Row) -> Iteration | None:
        """Moves to the row's time, and returns the iteration that it ends, if any."""
        roles = row.framework.by_role(row.values) if row.framework else {}
        roles = {role: value for role, value in roles.items() if 0 <= value < MAX_COUNT}
        if row.steps is not None and row.steps >= 0:
            roles.setdefault("steps", row.steps)
        if not row.is_iteration:
            self.set_time(row.timestamp)
            return None
        is_restart = goes_back(self._counters, roles, ("iteration", "restarts", "steps", "elapsed"))
        seconds = self._move(roles, roles.get("timestamp", row.timestamp), is_restart)
        steps = self._count_steps(roles)
        self.iterations += 1
        self.episodes = int(roles["episodes"]) if "episodes" in roles else self.episodes
        self._counters |= roles
        return Iteration(int(roles.get("iteration", self.iterations)), seconds, steps, is_restart)

    def _move(
        self, roles: dict[str, float], timestamp: float | None, is_restart: bool
    ) -> float | None:
        seconds, elapsed = (
            roles[role] if roles.get(role, MAX_SECONDS) < MAX_SECONDS else None
            for role in ("duration", "elapsed")
        )
        if seconds is None and elapsed is not None:
            before = self._counters.get("elapsed")
            if before is not None and elapsed >= before and not is_restart:
                seconds = None if _is_lost_in_rounding(before, elapsed) else elapsed - before
            elif roles.get("iteration", 2) <= 1:
                seconds = elapsed
        if timestamp is not None:
            self.set_time(timestamp, elapsed or seconds or 0.0)
            if seconds is None and self._iteration_began is not None and not is_restart:
                seconds = (
                    self.now - self._iteration_began if self.now >= self._iteration_began else None
                )
            self._iteration_began = self.now
        elif elapsed is not None:
            self.set_elapsed(elapsed)
        elif seconds is not None:
            self.now, self.is_timed = min(self.now + seconds, MAX_TIMESTAMP), True
        return seconds

    def _count_steps(self, roles: dict[str, float]) -> int | None:
        steps = roles.get("new_steps")
        if steps is None and "steps" in roles:
            count, before = roles["steps"], self._counters.get("steps")
            if before is None:
                # In an excerpt, the first count also holds the iterations before it.
                self._first_steps, self.steps = count, int(count)
                return int(count) if roles.get("iteration", 1) <= 1 else None
            if count >= before:
                steps = count - before
            elif count <= 2 * (self._first_steps or 0):  # Not from a checkpoint, but afresh.
                steps = count
        if steps is not None:
            self.steps = (self.steps or 0) + int(steps)
        return None if steps is None else int(steps)


def goes_back(before: dict[str, float], now: dict[str, float], counters: tuple[str, ...]) -> bool:
    """Returns whether any of these counters is lower now than before."""
    return any(now[role] < before[role] for role in counters if role in now and role in before)


def _is_lost_in_rounding(before: float, elapsed: float) -> bool:
    """Returns whether times of three digits, such as 1.23e+04, hide the iteration's length."""
    if before < 1000 or any(float(f"{one:.3g}") != one for one in (before, elapsed)):
        return False
    return bool(elapsed - before <= 2 * 10 ** (math.floor(math.log10(elapsed)) - 2))
