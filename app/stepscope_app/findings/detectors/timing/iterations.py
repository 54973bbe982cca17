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
from stepscope_app.data.run_data import RunData, until_refresh
from stepscope_app.findings.detectors.timing import pauses, periods

MIN_ITERATIONS = 5
# A lap is compared with this many around it, so that a slow-down is no row of spikes.
NEIGHBOURS = 21
# Times the usual, and seconds more. A lap holds many steps, so its time varies less than theirs.
SLOW_FACTOR, SLOW_SECONDS = 3.0, 0.5
# A slow lap is a stall from either of these on: times the usual, and seconds more.
STALLS = ((10.0, 30.0), (5.0, 300.0))
# Seconds. Stamps may be whole ones, so a shorter pause between two iterations is rounding.
MIN_PAUSE = 2.0
# Share of the period. The learner's update falls into whichever episode is under way.
BEAT_TOLERANCE = 0.25


class Laps(NamedTuple):
    noun: str  # "iteration" or "episode"
    stream: int | None
    rows: pd.DataFrame  # number, start, end, seconds, steps, usual, is_odd, is_stall

    def name(self, data: RunData, row: Any) -> str:
        is_among_others = self.stream is not None and len(data.record.streams) > 1
        owner = f" of {data.stream(self.stream or 0).name}" if is_among_others else ""
        return f"{self.noun} {row.number:,}{owner}"

    def subject(self, data: RunData) -> str:
        return self.noun if self.stream is None else f"{self.noun} {data.stream(self.stream).name}"

    def occurrences(self, data: RunData, rows: pd.DataFrame) -> pd.DataFrame:
        if self.stream is None:
            return rows[["start", "end"]].assign(key="iteration " + rows["number"].astype(str))
        name = data.stream(self.stream).name
        return rows[["start", "end"]].assign(
            stream=name, stream_id=self.stream, episode=rows["number"]
        )

    def describe(self, data: RunData, rows: pd.DataFrame) -> str:
        worst = next(rows.nlargest(1, "seconds").itertuples())
        took = f"took {words.duration(worst.seconds)} (usually {words.duration(worst.usual)})"
        if len(rows) == 1:
            return f"{words.capital(self.name(data, worst))} {took}."
        return (
            f"{words.count(len(rows), self.noun)} were far slower than those around them. The"
            f" slowest, {self.name(data, worst)}, {took}. They cost {words.duration(lost(rows))}."
        )


def lost(rows: pd.DataFrame) -> float:
    return float((rows["seconds"] - rows["usual"]).sum())


@until_refresh
def laps_of(data: RunData) -> list[Laps]:
    """Nothing for a recorded run. Episodes would only repeat what iterations say."""
    if not data.has(Has.ITERATIONS):
        return []
    found = list(_of_iterations(data)) or list(_of_episodes(data))
    return [Laps(noun, stream, _judged(rows)) for noun, stream, rows in found]


def _of_iterations(data: RunData) -> Iterator[Laps]:
    table = imported.iterations(data)
    since_last = table["end"].diff().mask(table["is_restart"])
    seconds = table["duration"].mask(since_last - table["duration"] > MIN_PAUSE, since_last)
    rows = pd.DataFrame({"number": table["iteration"], "end": table["end"], "seconds": seconds})
    rows = rows.assign(start=table["end"] - seconds, steps=table["steps"].astype(float))
    # The first of each start loads and compiles, or comes before any update.
    rows = rows[~table["is_restart"] & seconds.notna() & (table.index > 0)]
    if len(rows) >= MIN_ITERATIONS:
        yield Laps("iteration", None, rows)


def _of_episodes(data: RunData) -> Iterator[Laps]:
    table = pd.DataFrame(data.digest(digests.STORED_EPISODES))
    restarts = [mark["time"] for mark in data.record.events("mark")]
    table = table[(table["episode"] > 0) & ~table["start"].isin(restarts)]
    table = table.assign(number=table["episode"], steps=table["length"].astype(float))
    for stream, rows in table.assign(seconds=table["end"] - table["start"]).groupby("stream"):
        if len(rows) >= MIN_ITERATIONS:
            yield Laps("episode", int(stream), rows[["number", "start", "end", "seconds", "steps"]])


def _judged(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.reset_index(drop=True)
    seconds, steps = rows["seconds"], rows["steps"].where(rows["steps"] > 0)
    # A long episode may take long, and a short one still has its reset.
    usual = np.fmax(_around(seconds), _around(seconds / steps) * steps)
    has_whole_seconds = bool((seconds.round(4) % 1 == 0).all())
    usual = usual.fillna(seconds).clip(lower=1.0 if has_whole_seconds else 1e-6)
    excess = seconds - usual
    is_odd = ((seconds >= SLOW_FACTOR * usual) & (excess >= SLOW_SECONDS)).to_numpy(copy=True)
    progress = (steps.fillna(0).cumsum() if steps.notna().any() else rows["number"]).to_numpy(float)
    is_odd[is_odd] = ~_is_regular(excess.to_numpy()[is_odd], progress[is_odd], len(rows))
    is_long = sum((seconds >= factor * usual) & (excess >= more) for factor, more in STALLS) > 0
    return rows.assign(usual=usual, is_odd=is_odd, is_stall=is_odd & is_long)


def _around(values: pd.Series) -> pd.Series:
    """The higher of the medians before and after: a change of level is not a spike."""
    before, after = (
        side.shift().rolling(NEIGHBOURS // 2, min_periods=3).median()
        for side in (values, values.iloc[::-1])
    )
    return np.fmax(before, after.iloc[::-1])


def _is_regular(excess: Array, progress: Array, laps: int) -> Array:
    """Updates, evaluations and checkpoints: delays of one size that keep a beat, or are common."""
    is_regular = np.zeros(len(excess), bool)
    for members in pauses.of_like_length(excess):
        is_common = len(members) >= max(pauses.MIN_COMMON, pauses.COMMON_SHARE * laps)
        is_on_beat = periods.on_rough_beat(progress[members], BEAT_TOLERANCE)
        is_alike = excess[members] <= periods.MAX_FACTOR * np.median(excess[members])
        is_regular[members] = (is_common | is_on_beat) & is_alike
    return is_regular
