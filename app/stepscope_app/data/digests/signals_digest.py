"""Sums up one segment of phases, logged scalars and garbage collections."""

from __future__ import annotations

import numpy as np

from stepscope.store import schema
from stepscope.store.schema import Columns
from stepscope_app.data import digests
from stepscope_app.data.digests import Digest, timing
from stepscope_app.data.grouping import (
    as_dict,
    begins_group,
    bounds,
    reduce_groups,
    runs,
    seconds,
    select,
    sorted_by,
)

# Up to this many phases or values of one name in a segment are each a bin of their own.
MAX_BINS = 1024


def digest_signals(signals: Columns, source: int, before: Digest | None) -> Digest:
    counts = as_dict(before[digests.PHASE_TOTALS], "timer", "count") if before else {}
    waits = select(signals, signals["kind"] != schema.METRIC)
    waits["timer"] = np.where(waits["kind"] == schema.GC, timing.GC, waits["name"].astype(np.int64))
    occurrences, ends = timing.occurrences_in(waits), timing.ends_of(waits)
    parts = []
    for timer in np.union1d(waits["timer"], [timing.GC]).tolist():
        rows = np.flatnonzero(waits["timer"] == timer)
        bin_of = np.arange(len(rows)) // (1 + len(rows) // MAX_BINS)
        start, length = seconds(waits["time"][rows]), seconds(waits["duration"][rows])
        total = int(occurrences[rows].sum())
        sums = timing.Sums(occurrences[rows], ends[rows]) if total > len(rows) else None
        part = timing.digest_waits(source, timer, start, length, bin_of, {}, rows, sums)
        part.slow["nth"] = part.slow["nth"] + counts.get(timer, 0)
        depth = waits["depth"][rows].min(initial=0xFFFF)
        part.bins["depth"] = np.full(len(part.bins["end"]), depth)
        counts[timer] = counts.get(timer, 0) + total
        parts.append(part)
    joined = timing.Waits.joined(parts)
    totals = {"timer": np.array(list(counts)), "count": np.array(list(counts.values()))}
    return {
        digests.PHASE_BINS: joined.bins,
        digests.PHASE_HISTOGRAM: joined.histogram,
        digests.SLOW_PHASES: joined.slow,
        digests.PHASE_TOTALS: totals,
        **_metrics(sorted_by(select(signals, signals["kind"] == schema.METRIC), "name")),
    }


def _metrics(rows: Columns) -> Digest:
    names, time, value = rows["name"].astype(np.int64), seconds(rows["time"]), rows["value"]
    begins = begins_group(names)
    first, last = bounds(begins)
    nth = np.arange(len(names)) - np.repeat(first, last - first + 1)
    size = np.repeat(1 + (last - first) // MAX_BINS, last - first + 1)
    finite = np.where(np.isfinite(value), value, np.nan)
    first, last = bounds(begins_group(names, nth // size))
    bad_first, bad_last = runs(np.isnan(finite), begins)
    return {
        digests.METRIC_BINS: {
            "name": names[first],
            "start": time[first],
            "end": time[last],
            "low": reduce_groups(np.fmin, finite, first),
            "high": reduce_groups(np.fmax, finite, first),
        },
        digests.NON_FINITE_METRICS: {
            "source": rows["source"][bad_first],
            "name": names[bad_first],
            "start": time[bad_first],
            "end": time[bad_last],
            "count": bad_last - bad_first + 1,
            "value": value[bad_first],
        },
    }
