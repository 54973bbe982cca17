"""Sums up the waits of one segment: bins for plots, a histogram, and each slow one by itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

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

BINS_A_SEGMENT = 128
BUCKETS_AN_OCTAVE = 8
# Waits that are kept one by one: the longest few, if they stand out or are long by any measure.
MAX_SLOW_ROWS = 512
SLOW_FACTOR = 3
SLOW_FLOOR_SECONDS = 1e-3
LONG_SECONDS = 0.2
MIN_SECONDS = 1e-8


class Waits(NamedTuple):
    bins: Columns
    histogram: Columns
    slow: Columns

    @classmethod
    def joined(cls, parts: list[Waits]) -> Waits:
        return cls(*(concatenate(list(same)) for same in zip(*parts, strict=True)))


def bucket_seconds(bucket: Array) -> Array:
    """The middle of a histogram bucket."""
    middle: Array = MIN_SECONDS * 2 ** ((bucket + 0.5) / BUCKETS_AN_OCTAVE)
    return middle


def digest_waits(
    source: int, timer: int, start: Array, length: Array, bin_of: Array, facts: Columns, rows: Array
) -> Waits:
    """`facts[name][rows[i]]` describes wait `i`, and is kept with it if it is slow."""
    octaves = np.log2(np.maximum(length, MIN_SECONDS) / MIN_SECONDS)
    first, last = bounds(begins_group(bin_of))
    count = last - first + 1
    bins = {
        "start": start[first],
        "end": start[last] + length[last],
        "count": count,
        "total": reduce_groups(np.add, length, first),
        "low": reduce_groups(np.minimum, length, first),
        "high": reduce_groups(np.maximum, length, first),
        # The geometric mean, which a few spikes hardly move.
        "typical": MIN_SECONDS * 2 ** (reduce_groups(np.add, octaves, first) / count),
    }
    buckets = (octaves * BUCKETS_AN_OCTAVE).astype(np.intp)
    counts = np.bincount(buckets)
    filled = np.flatnonzero(counts)
    histogram = {"bucket": filled, "count": counts[filled]}
    median = bucket_seconds(np.searchsorted(np.cumsum(counts), [len(length) / 2])).item()
    slow = np.flatnonzero(
        length >= min(max(SLOW_FLOOR_SECONDS, SLOW_FACTOR * median), LONG_SECONDS)
    )
    if len(slow) > MAX_SLOW_ROWS:
        slow = np.sort(slow[np.argpartition(length[slow], -MAX_SLOW_ROWS)[-MAX_SLOW_ROWS:]])
    slow_rows = {"start": start[slow], "seconds": length[slow], "nth": slow}
    slow_rows.update({name: values[rows[slow]] for name, values in facts.items()})
    parts = Waits(bins, histogram, slow_rows)
    for part in parts:
        size = len(next(iter(part.values())))
        part.update(source=np.full(size, source, np.int64), timer=np.full(size, timer, np.int64))
    return parts
