"""Finds the waits that come at even intervals, among others that do not."""

from __future__ import annotations

from collections import Counter

import numpy as np

from stepscope.store.schema import Array

MIN_REPEATS = 3
# A beat that stops before the run does is told from chance by having this many.
MIN_REPEATS_IF_STOPPED = 5
# Share of a beat's turns at which there must be a wait.
KEPT_SHARE = 0.7
# Intervals are sought between waits that have up to this many others between them.
MAX_BETWEEN = 3
MAX_PERIODS_TRIED = 8
# A wait on the beat is still odd if it is this many times longer than the beats next to it.
MAX_FACTOR = 5


def on_exact_beats(counts: Array, seconds: Array, total: int) -> Array:
    """Which waits come every N calls or episodes, of `total`. There may be several such beats."""
    found = np.zeros(len(counts), bool)
    for period in _likely_periods(counts):
        offsets = counts % period
        for offset, hits in Counter(offsets.tolist()).most_common(2):
            members = np.flatnonzero(offsets == offset)
            first, last = counts[members[0]], counts[members[-1]]
            goes_on = hits >= max(MIN_REPEATS, KEPT_SHARE * ((total - first) // period + 1))
            stops = hits >= max(MIN_REPEATS_IF_STOPPED, KEPT_SHARE * ((last - first) / period + 1))
            if goes_on or stops:
                found[members[_is_like_its_neighbours(seconds[members])]] = True
    return found


def on_rough_beat(positions: Array, tolerance: float) -> Array:
    """Which waits have another one a period away, give or take this share of it."""
    intervals = np.diff(positions)
    if len(intervals) < MIN_REPEATS or np.median(intervals) <= 0:
        return np.zeros(len(positions), bool)
    period = np.median(intervals)
    is_even = np.abs(intervals - period) <= tolerance * period
    if is_even.sum() < max(MIN_REPEATS, KEPT_SHARE * len(intervals)):
        return np.zeros(len(positions), bool)
    has_partner: Array = np.append(is_even, False) | np.append(False, is_even)
    return has_partner


def _likely_periods(counts: Array) -> list[int]:
    intervals: Counter[int] = Counter()
    for apart in range(1, MAX_BETWEEN + 2):
        intervals.update((counts[apart:] - counts[:-apart]).tolist())
    common = intervals.most_common(MAX_PERIODS_TRIED)
    return [period for period, times in common if period > 1 and times >= MIN_REPEATS - 1]


def _is_like_its_neighbours(seconds: Array) -> Array:
    neighbours = np.maximum(np.append(seconds[1:], 0), np.append(0, seconds[:-1]))
    is_like: Array = seconds <= MAX_FACTOR * neighbours
    return is_like
