"""Memory that jumps up and comes back down."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope import words
from stepscope.store.processes import Process
from stepscope_app.findings import spans, trends
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs.data import RunData
from stepscope_app.runs.grouping import runs

ADVICE = "Size the machine for the peak, not for the usual level."
MOST_OCCURRENCES = 200


@dataclass(frozen=True)
class Limits:
    # A spike is at least this many bytes, and this share of the level around it.
    least_bytes: float = 50e6
    least_share: float = 0.2
    # Seconds. What stays up for longer is a new level.
    longest: float = 120.0
    # It is a warning if it takes this share of the memory that was free.
    harmful_share: float = 0.5


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    by_sort: dict[str, list[tuple[Process, float, float, float, float]]] = {}
    for process, samples in data.process_samples().items():
        times, rss = trends.while_working(data, samples, "rss")
        if len(rss) < 3 or np.ptp(rss) < limits.least_bytes:
            continue
        window = pd.Timedelta(seconds=limits.longest)
        before = pd.Series(rss, pd.to_timedelta(times - times[0], "s")).rolling(window).min()
        after = (
            pd.Series(rss[::-1], pd.to_timedelta(times[-1] - times[::-1], "s"))
            .rolling(window)
            .min()
        )
        level = np.maximum(before.to_numpy(), after.to_numpy()[::-1])
        is_high = rss - level >= np.maximum(limits.least_bytes, limits.least_share * level)
        for first, last in zip(*runs(is_high, np.arange(len(rss)) == 0), strict=True):
            peak = first + int(rss[first : last + 1].argmax())
            spike = (process, times[first], times[last], rss[peak], level[peak])
            by_sort.setdefault(process.label.partition(" ")[0], []).append(spike)
    hosts = data.samples("hosts")
    for spikes in by_sort.values():
        spikes.sort(key=lambda spike: spike[4] - spike[3])
        process, _, _, peak, level = spikes[0]
        free = hosts["available"][hosts["host"] == process.host.name].median()
        occurrences = [
            spans.at_moment(data, start, end, owner)
            for owner, start, end, *_ in spikes[:MOST_OCCURRENCES]
        ]
        summary = (
            f"The memory of {spans.who(process)} jumps from {words.size(level)} to {words.size(peak)} and back,"
            f" {words.count(len(spikes), 'time') if len(spikes) > 1 else spans.when(data, occurrences[0])}."
        )
        severity = WARNING if peak - level >= limits.harmful_share * free else INFO
        yield Finding(
            "memory_spike", severity, summary, ADVICE, occurrences, {"peak": peak, "level": level}
        )
