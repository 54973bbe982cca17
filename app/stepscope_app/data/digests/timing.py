"""Sums up the waits of one segment: bins for plots, a histogram, and each slow one by itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepscope.rules import PHASE_SUM_SECONDS
from stepscope.store import schema
from stepscope.store.schema import Array, Columns
from stepscope_app.data.grouping import begins_group, bounds, concatenate, reduce_groups

# Where time is spent. A phase's timer is the id of its name.
STEP, RESET, RENDER, GAP = 0, 1, 2, 3
STEP_WITH_RESET = 4  # a vector env's step in which some of its envs were reset
GAP_BEFORE_RESET = 5  # apart from other gaps, since many programs learn between episodes
GC = 6
EPISODE = -1  # of an imported run, which has no calls
LAST_BUILTIN_TIMER = GC
GAPS = (GAP, GAP_BEFORE_RESET)
TIMER_NAMES = {
    STEP: "step", RESET: "reset", RENDER: "render", GAP: "gap", STEP_WITH_RESET: "step",
    GAP_BEFORE_RESET: "gap", GC: "gc", EPISODE: "episode",
}  # fmt: skip
PHASE = "phase:"  # begins the name of a phase's timer

BINS_PER_SEGMENT = 128
BUCKETS_PER_OCTAVE = 8
# Waits that are kept one by one: the longest few, if they stand out or are long by any measure.
MAX_SLOW_ROWS = 512
SLOW_FACTOR = 3  # times the median
MIN_SLOW_SECONDS = 1e-3
LONG_SECONDS = 0.2
MIN_SECONDS = 1e-8  # where the histogram's first bucket begins


class Waits(NamedTuple):
    bins: Columns
    histogram: Columns
    slow: Columns

    @classmethod
    def joined(cls, parts: list[Waits]) -> Waits:
        return cls(*(concatenate(list(same)) for same in zip(*parts, strict=True)))


def is_phase(timer_name: str) -> bool:
    return timer_name.startswith(PHASE)


def phase_name(timer_name: str) -> str:
    return timer_name.removeprefix(PHASE)


def is_between_calls(timer_name: str) -> bool:
    return timer_name == "gap" or is_phase(timer_name)


def bucket_seconds(bucket: Array) -> Array:
    """Returns the middle of each histogram bucket, in seconds."""
    middle: Array = MIN_SECONDS * 2 ** ((bucket + 0.5) / BUCKETS_PER_OCTAVE)
    return middle


def occurrences_in(signals: Columns) -> Array:
    """Returns how many waits each row of `signals` stands for: more than one if it is a sum."""
    is_sum = (signals["kind"] == schema.PHASE) & (signals["value"] > 1)
    return np.where(is_sum, signals["value"], 1).astype(np.int64)


def ends_of(signals: Columns) -> Array:
    """Returns each row's end in seconds. A sum's waits are spread up to the phase's next row."""
    start = signals["time"] / 1e9
    ends: Array = start + signals["duration"] / 1e9
    is_sum = occurrences_in(signals) > 1
    if is_sum.any():
        order = np.lexsort((start, signals["name"], signals["source"]))
        is_last = np.roll(begins_group(signals["source"][order], signals["name"][order]), -1)
        following = np.empty(len(start))
        following[order] = np.where(is_last, ends[order], np.roll(start[order], -1))
        ends = np.where(is_sum, np.fmax(ends, np.fmin(following, start + PHASE_SUM_SECONDS)), ends)
    return ends


class Sums(NamedTuple):
    """For rows that may each sum up several waits: how many, and when the last of them ended."""

    counts: Array
    ends: Array


def digest_waits(
    source: int,
    timer: int,
    start: Array,
    length: Array,
    bin_of: Array,
    facts: Columns,
    rows: Array,
    sums: Sums | None = None,
) -> Waits:
    """Sums up one timer's waits. A slow wait `i` is kept with each `facts[name][rows[i]]`."""
    totals = length
    if sums is not None:
        length = totals / sums.counts
    octaves = np.log2(np.maximum(length, MIN_SECONDS) / MIN_SECONDS)
    first, last = bounds(begins_group(bin_of))
    count = last - first + 1 if sums is None else reduce_groups(np.add, sums.counts, first)
    weighted = octaves if sums is None else octaves * sums.counts
    bins = {
        "start": start[first],
        "end": start[last] + length[last] if sums is None else sums.ends[last],
        "count": count,
        "total": reduce_groups(np.add, totals, first),
        "low": reduce_groups(np.minimum, length, first),
        "high": reduce_groups(np.maximum, length, first),
        # The geometric mean, which a few spikes hardly move.
        "typical": MIN_SECONDS * 2 ** (reduce_groups(np.add, weighted, first) / count),
    }
    buckets = (octaves * BUCKETS_PER_OCTAVE).astype(np.intp)
    counts = np.bincount(buckets, None if sums is None else sums.counts).astype(np.int64)
    filled = np.flatnonzero(counts)
    histogram = {"bucket": filled, "count": counts[filled]}
    median = bucket_seconds(np.searchsorted(np.cumsum(counts), [counts.sum() / 2])).item()
    threshold = min(max(MIN_SLOW_SECONDS, SLOW_FACTOR * median), LONG_SECONDS)
    slow = np.flatnonzero(length >= threshold)
    if sums is not None:
        slow = slow[sums.counts[slow] == 1]
    if len(slow) > MAX_SLOW_ROWS:
        slow = np.sort(slow[np.argpartition(length[slow], -MAX_SLOW_ROWS)[-MAX_SLOW_ROWS:]])
    nth = slow if sums is None else np.cumsum(sums.counts)[slow] - 1
    slow_rows = {"start": start[slow], "seconds": length[slow], "nth": nth}
    slow_rows.update({name: values[rows[slow]] for name, values in facts.items()})
    parts = Waits(bins, histogram, slow_rows)
    for part in parts:
        size = len(next(iter(part.values())))
        part.update(source=np.full(size, source, np.int64), timer=np.full(size, timer, np.int64))
    return parts
