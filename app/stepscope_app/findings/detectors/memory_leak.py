"""A process whose memory keeps growing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope.store.processes import Process
from stepscope.store.schema import Array
from stepscope_app.findings import spans, trends
from stepscope_app.findings.model import ERROR, INFO, WARNING, Finding
from stepscope_app.runs.data import RunData

LEAK_ADVICE = "Until the leak is found, restart the env or its process now and then. Renderers and physics engines often leak at each reset."
BUFFER_ADVICE = "No leak if it is a buffer. Check that it fits into memory when it is full."


@dataclass(frozen=True)
class Limits:
    # Bytes. Allocators and caches grow by less.
    least_bytes: float = 30e6
    # A replay buffer takes, for each step, up to this many observations and this many bytes more.
    buffer_observations: float = 2.5
    buffer_overhead: float = 2000
    # Seconds left at which a leak is an error.
    urgent_seconds: float = 3600


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    by_sort: dict[tuple[bool, str], list[tuple[Process, trends.Growth, str]]] = {}
    for process, samples in data.process_samples().items():
        times, rss = trends.while_working(data, samples, "rss")
        growth = trends.steady_growth(times, rss, limits.least_bytes)
        if growth is not None:
            rate, is_buffer = _rate(data, process, growth, times, rss, limits)
            by_sort.setdefault((is_buffer, process.label.partition(" ")[0]), []).append(
                (process, growth, rate)
            )
    for (is_buffer, _), leaks in by_sort.items():
        process, growth, rate = max(leaks, key=lambda leak: leak[1].rate)
        left = _seconds_left(
            data, process, sum(one.rate for other, one, _ in leaks if other.host == process.host)
        )
        summary = f"The memory of {spans.who(process)} grows by {rate}, and has reached {words.size(growth.level)}."
        summary += (
            f" So does that of {words.count(len(leaks) - 1, 'other')}." if len(leaks) > 1 else ""
        )
        summary += " That is what a replay buffer takes as it fills." if is_buffer else ""
        summary += (
            f" At this rate memory runs out in {words.duration(left)}." if left is not None else ""
        )
        severity = (
            INFO if is_buffer else ERROR if (left or np.inf) < limits.urgent_seconds else WARNING
        )
        occurrences = [spans.at_moment(data, one.start, one.end, owner) for owner, one, _ in leaks]
        evidence = {"bytes_per_second": growth.rate, "seconds_left": left}
        yield Finding(
            "memory_leak",
            severity,
            summary,
            BUFFER_ADVICE if is_buffer else LEAK_ADVICE,
            occurrences,
            evidence,
        )


def _rate(
    data: RunData, process: Process, growth: trends.Growth, times: Array, rss: Array, limits: Limits
) -> tuple[str, bool]:
    """The rate in words, and whether it is that of a replay buffer."""
    steps, resets, reset_times = trends.work_during(data, process, growth.start, growth.end)
    if not steps:
        return f"{words.size(60 * growth.rate)} a minute", False
    per_step = f"{words.size(growth.amount / steps)} a step"
    per_reset = f"{words.size(growth.amount / max(1, resets))} a reset"
    inside = (times >= growth.start) & (times <= growth.end)
    # Which intervals between samples hold a reset, and how much of the growth is in those.
    has_reset = np.diff(np.searchsorted(reset_times, times[inside] + 1e-6)) > 0
    growth_share = np.diff(rss[inside])[has_reset].sum() / max(1.0, np.diff(rss[inside]).sum())
    time_share = np.diff(times[inside])[has_reset].sum() / np.ptp(times[inside])
    if resets >= 3 and growth_share > 0.8 and time_share < 0.6:
        return per_reset, False
    sizes = {
        note["key"]: int(note["detail"])
        for note in data.record.events("observation")
        if note["problem"] == "size" and note["detail"].isdecimal() and note["key"] != "render"
    }
    could_be_stored = limits.buffer_observations * sum(sizes.values()) + limits.buffer_overhead
    is_learner = (
        process.role is not None
        and not process.label.startswith("worker")
        or any(
            stream.process is process and not stream.is_hidden
            for stream in data.record.streams.values()
        )
    )
    is_buffer = is_learner and growth.amount / steps <= could_be_stored
    cannot_tell = resets >= 3 and time_share >= 0.6
    return (f"{per_reset} ({per_step})" if cannot_tell and not is_buffer else per_step), is_buffer


def _seconds_left(data: RunData, process: Process, rate: float) -> float | None:
    hosts = data.samples("hosts")
    own = hosts[
        (hosts["host"] == process.host.name) & (hosts["time"] <= (process.end.time or np.inf))
    ]
    return float(own["available"].iloc[-1]) / rate if len(own) else None
