"""Descriptors, threads or child processes whose number keeps growing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope import words
from stepscope.runinfo.processes import Process
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import locate, trends
from stepscope_app.findings.common.kind import Kind, needs
from stepscope_app.findings.common.model import WARNING, Finding

KIND = Kind("handle_leak", "Handle leak", rank=160)
ADVICE = (
    "Close each env, viewer, pipe and pool that you make. Envs that are made anew for each"
    " episode are the usual source."
)


@dataclass(frozen=True)
class Limits:
    # How many more there must be. Pools of connections and threads fill by less.
    descriptors: int = 30
    threads: int = 30
    processes: int = 12


@needs(Has.RESOURCES)
def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    for column, noun, least in (
        ("descriptors", "open descriptors", limits.descriptors),
        ("threads", "threads", limits.threads),
    ):
        growths = {}
        for process in data.process_samples():
            times, counts = trends.once_started(data, process, column)
            if growth := trends.growth_at_work(data, times, counts, least, process):
                growths[process] = growth
        if growths:
            process = max(growths, key=lambda one: growths[one].rate)
            limit = process.descriptor_limit if column == "descriptors" else None
            yield _finding(data, column, f"The {noun} of {process.title}", process, growths, limit)
    starts = np.sort([process.start for process in data.record.processes])
    ends = np.sort([process.end.time or np.inf for process in data.record.processes])
    if len(starts) > limits.processes:
        times = np.linspace(*data.time_range(), 40)[:-2]
        alive = np.searchsorted(starts, times, "right") - np.searchsorted(ends, times)
        growth = trends.steady_growth(
            *trends.while_working(data, pd.DataFrame({"time": times, "alive": alive}), "alive"),
            limits.processes,
        )
        if growth is not None:
            root = data.record.processes[0]
            yield _finding(data, "processes", "The run's processes", root, {root: growth}, None)


def _finding(
    data: RunData,
    handles: str,
    subject: str,
    process: Process,
    growths: dict[Process, trends.Growth],
    limit: int | None,
) -> Finding:
    growth = growths[process]
    _, resets, _ = trends.work_during(data, process, growth.start, growth.end)
    rate = (
        f"{words.number(growth.amount / resets)} a reset"
        if resets >= trends.MIN_RESETS
        else f"{words.number(60 * growth.rate)} a minute"
    )
    summary = f"{subject} grow in number by {rate}, and have reached {growth.level:,.0f}."
    left = max(0.0, limit - growth.level) / growth.rate if limit is not None and limit > 0 else None
    if left is not None:
        summary += f" At this rate they meet the limit of {limit:,} in {words.duration(left)}."
    occurrences = [
        locate.at_moment(data, one.start, one.end, owner) for owner, one in growths.items()
    ]
    return KIND.finding(
        WARNING,
        summary,
        ADVICE,
        occurrences,
        {"per_second": growth.rate, "limit": limit, "seconds_left": left},
        subject=handles,
    )
