"""One of several like envs whose steps take much longer than the others'."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope_app.findings.model import WARNING, Finding
from stepscope_app.runs import time_split
from stepscope_app.runs import timing_digest as timing
from stepscope_app.runs.data import RunData

ADVICE = "A vector env is as slow as its slowest member. Compare this one's scene, CPU and host with the others'."


@dataclass(frozen=True)
class Limits:
    # Times the median step of the others.
    factor: float = 2.5
    # Seconds above it. Quicker steps differ by which core they happen to run on.
    seconds: float = 5e-4
    fewest_steps: int = 20


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    peers: dict[tuple[str, int], dict[int, float]] = {}
    for hidden in (False, True):
        histogram = data.part("calls", "histogram", hidden=hidden)
        for source, rows in histogram[histogram["place"] == timing.STEP].groupby("source"):
            stream = data.stream(source)
            if rows["count"].sum() >= limits.fewest_steps:
                family = (
                    (stream.shown_as.group, -1)
                    if stream.shown_as
                    else (stream.group, stream.member is None)
                )
                peers.setdefault(family, {})[source] = time_split.quantile(rows, 0.5)
    for medians in peers.values():
        slow = {}
        for source, median in medians.items():
            others = [
                other
                for peer, other in medians.items()
                if peer != source and _overlap(data, source, peer)
            ]
            usual = float(np.median(others)) if others else np.inf
            if median >= max(limits.factor * usual, usual + limits.seconds):
                slow[source] = median, usual
        if slow:
            median, usual = max(slow.values())
            streams = [data.stream(source) for source in slow]
            summary = (
                f"{words.listing([stream.name for stream in streams])} {'takes' if len(slow) == 1 else 'take'}"
                f" {words.duration(median)} a step, {words.number(median / usual)} times as long as"
                f" the {words.count(len(medians) - len(slow), 'other')} ({words.duration(usual)})."
            )
            occurrences = [
                {
                    "stream": stream.name, "stream_id": (stream.shown_as or stream).id,
                    "host": stream.process.host.name, "pid": stream.process.pid,
                    "start": stream.opened, "end": stream.closed or data.span()[1],
                }
                for stream in streams
            ]  # fmt: skip
            yield Finding(
                "straggler",
                WARNING,
                summary,
                ADVICE,
                occurrences,
                {"median": median, "others": usual},
            )


def _overlap(data: RunData, one: int, other: int) -> bool:
    streams = data.stream(one), data.stream(other)
    return max(stream.opened for stream in streams) < min(
        stream.closed or np.inf for stream in streams
    )
