"""The pace of an imported run, at the grain that its files have: iterations, or else episodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stepscope import words
from stepscope.store.schema import Array
from stepscope_app.data import digests, imported
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData, cached_until_refresh
from stepscope_app.findings.detectors.timing import pauses, periods

MIN_ITERATIONS = 5
# An interval is compared with this many around it, so that a slow-down is no row of spikes.
NEIGHBOUR_INTERVALS = 21
# Times the usual, and seconds more. An interval has many steps, so it varies less than they do.
SLOW_FACTOR, SLOW_SECONDS = 3.0, 0.5
# A slow interval is a stall from either of these on: times the usual, and seconds more.
STALL_RULES = ((10.0, 30.0), (5.0, 300.0))
# Stamps may be whole seconds, so a shorter pause between two iterations is rounding.
MIN_PAUSE_SECONDS = 2.0
# Share of the period. The learner's update falls into whichever episode is under way.
PERIOD_TOLERANCE = 0.25


class Intervals(NamedTuple):
    """The durations of a run's iterations, or of the episodes of one of its streams."""

    noun: str  # "iteration" or "episode"
    stream: int | None
    rows: pd.DataFrame  # number, start, end, seconds, steps, usual, is_outlier, is_stall

    def name(self, data: RunData, row: Any) -> str:
        is_among_others = self.stream is not None and len(data.record.streams) > 1
        owner = f" of {data.stream(self.stream or 0).name}" if is_among_others else ""
        return f"{self.noun} {row.number:,}{owner}"

    def subject(self, data: RunData) -> str:
        return self.noun if self.stream is None else f"{self.noun} {data.stream(self.stream).name}"

    def occurrences(self, data: RunData, rows: pd.DataFrame) -> pd.DataFrame:
        if self.stream is None:
            return rows[["start", "end"]].assign(key="iteration " + rows["number"].astype(str))
        stream = {"stream": data.stream(self.stream).name, "stream_id": self.stream}
        return rows[["start", "end"]].assign(**stream, episode=rows["number"])

    def describe(self, data: RunData, rows: pd.DataFrame) -> str:
        worst = next(rows.nlargest(1, "seconds").itertuples())
        took = f"took {words.duration(worst.seconds)} (usually {words.duration(worst.usual)})"
        if len(rows) == 1:
            return f"{words.capital(self.name(data, worst))} {took}."
        cost = words.duration(lost_seconds(rows))
        return (
            f"{words.count(len(rows), self.noun)} were far slower than those around them. The"
            f" slowest, {self.name(data, worst)}, {took}. They cost {cost}."
        )


def lost_seconds(rows: pd.DataFrame) -> float:
    return float((rows["seconds"] - rows["usual"]).sum())


@cached_until_refresh
def intervals_of(data: RunData) -> list[Intervals]:
    """Returns an imported run's iterations or, if it has none, the episodes of each stream."""
    if not data.has(Has.ITERATIONS):
        return []
    found = list(_of_iterations(data)) or list(_of_episodes(data))
    return [Intervals(noun, stream, _with_outliers(rows)) for noun, stream, rows in found]


def _of_iterations(data: RunData) -> Iterator[Intervals]:
    table = imported.iterations(data)
    since_last = table["end"].diff().mask(table["is_restart"])
    seconds = table["duration"].mask(since_last - table["duration"] > MIN_PAUSE_SECONDS, since_last)
    rows = pd.DataFrame({"number": table["iteration"], "end": table["end"], "seconds": seconds})
    rows = rows.assign(start=table["end"] - seconds, steps=table["steps"].astype(float))
    # The first of each start loads and compiles, or comes before any update.
    rows = rows[~table["is_restart"] & seconds.notna() & (table.index > 0)]
    if len(rows) >= MIN_ITERATIONS:
        yield Intervals("iteration", None, rows)


def _of_episodes(data: RunData) -> Iterator[Intervals]:
    table = pd.DataFrame(data.digest(digests.STORED_EPISODES))
    restarts = [mark["time"] for mark in data.record.events("mark")]
    table = table[(table["episode"] > 0) & ~table["start"].isin(restarts)]
    table = table.assign(number=table["episode"], steps=table["length"].astype(float))
    for stream, rows in table.assign(seconds=table["end"] - table["start"]).groupby("stream"):
        if len(rows) >= MIN_ITERATIONS:
            columns = ["number", "start", "end", "seconds", "steps"]
            yield Intervals("episode", int(stream), rows[columns])


def _with_outliers(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.reset_index(drop=True)
    seconds, steps = rows["seconds"], rows["steps"].where(rows["steps"] > 0)
    # A long episode may take long, and a short one still has its reset.
    usual = np.fmax(_local_median(seconds), _local_median(seconds / steps) * steps)
    has_whole_seconds = bool((seconds.round(4) % 1 == 0).all())
    usual = usual.fillna(seconds).clip(lower=1.0 if has_whole_seconds else 1e-6)
    excess = seconds - usual
    is_outlier = ((seconds >= SLOW_FACTOR * usual) & (excess >= SLOW_SECONDS)).to_numpy(copy=True)
    progress = (steps.fillna(0).cumsum() if steps.notna().any() else rows["number"]).to_numpy(float)
    is_outlier[is_outlier] = ~_is_regular(
        excess.to_numpy()[is_outlier], progress[is_outlier], len(rows)
    )
    is_long = sum((seconds >= times * usual) & (excess >= more) for times, more in STALL_RULES) > 0
    return rows.assign(usual=usual, is_outlier=is_outlier, is_stall=is_outlier & is_long)


def _local_median(values: pd.Series) -> pd.Series:
    """Returns the higher of the medians before and after, since a change of level is no spike."""
    before, after = (
        side.shift().rolling(NEIGHBOUR_INTERVALS // 2, min_periods=3).median()
        for side in (values, values.iloc[::-1])
    )
    return np.fmax(before, after.iloc[::-1])


def _is_regular(excess: Array, progress: Array, total: int) -> Array:
    """Marks delays of one size that are periodic or common: updates, evaluations, checkpoints."""
    is_regular = np.zeros(len(excess), bool)
    for members in pauses.cluster_by_length(excess):
        is_common = len(members) >= max(pauses.MIN_COMMON_WAITS, pauses.COMMON_SHARE * total)
        is_periodic = periods.roughly_periodic(progress[members], PERIOD_TOLERANCE)
        is_alike = excess[members] <= periods.MAX_LENGTH_FACTOR * np.median(excess[members])
        is_regular[members] = (is_common | is_periodic) & is_alike
    return is_regular
