"""Pairs each onset or affected episode with healthy ones just before and just after it.

As many come from before as from after, so that a drift over time puts the case in the middle of
its controls and not at their top. Only the last onset of a run may have nothing after it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope.runinfo.streams import Stream
from stepscope.store import schema
from stepscope.store.clocks import ROUNDING_SECONDS
from stepscope.store.schema import Array, Columns
from stepscope_app.data.grouping import select
from stepscope_app.data.run_data import RunData, until_refresh
from stepscope_app.findings.associations.signals import LENGTH, MIN_WAIT, Signal

MAX_CASES = 40
CONTROL_STEPS_A_SIDE = 20
CONTROL_EPISODES_A_SIDE = 8
# Healthy steps before a lone onset, against which it may be called unusual.
CONTROL_STEPS_OF_A_LONE_ONSET = 2000
# The moment before an onset reaches back over this many calls.
LEAD_CALLS = 2
# Controls are sought this many episodes away, but within this many steps.
REACH_EPISODES = 3
REACH_STEPS = (100, 3000)


@dataclass(frozen=True)
class Matched:
    """Windows of time: the first is the case, and the rest are its controls."""

    stream: Stream
    starts: Array
    ends: Array
    gap: Signal | None = None
    is_balanced: bool = True


def onsets(data: RunData, occurrences: pd.DataFrame) -> list[Matched]:
    random = np.random.default_rng(0)
    cases = occurrences.drop_duplicates(["stream_id", "start"])
    found = []
    for position in _spread(len(cases)):
        moments = _Moments(data, occurrences, cases.iloc[position], is_lone=False)
        before, after = moments.healthy()
        count = min(CONTROL_STEPS_A_SIDE, len(before), len(after))
        if count:
            sides = [random.choice(side, count, replace=False) for side in (before, after)]
            found.append(moments.matched(np.concatenate(sides)))
        elif len(before) and position == len(cases) - 1:
            found.append(moments.matched(before[-2 * CONTROL_STEPS_A_SIDE :], is_balanced=False))
    return found


def first_onset(data: RunData, occurrences: pd.DataFrame) -> list[Matched]:
    """With many healthy steps before it, if there are any."""
    moments = _Moments(data, occurrences, occurrences.iloc[0], is_lone=True)
    before = moments.healthy()[0][-CONTROL_STEPS_OF_A_LONE_ONSET:]
    return [moments.matched(before)] if len(before) else []


class _Moments:
    """A window for each call around one onset, from the return of an earlier call to its own.

    One more window ends at the onset, for a call that never returned.
    """

    def __init__(
        self, data: RunData, occurrences: pd.DataFrame, case: pd.Series, is_lone: bool
    ) -> None:
        self._stream = data.stream(case["stream_id"])
        self._faults = occurrences[occurrences["stream_id"] == self._stream.id]
        self._calls = _calls_around(data, self._stream, case, is_lone)
        returns = (self._calls["time"] + self._calls["duration"]) / 1e9
        self._onset = int(np.searchsorted(returns, case["start"] + ROUNDING_SECONDS))
        self._ends = np.append(returns, case["start"])
        self._starts = self._ends[np.maximum(np.arange(len(self._ends)) - LEAD_CALLS, 0)]

    def healthy(self) -> tuple[Array, Array]:
        """The windows before the onset and those after it that can be compared with it."""
        faults, onset = self._faults, self._onset
        latest_end = np.maximum.accumulate(faults["end"].fillna(faults["start"]).to_numpy())
        begun = np.searchsorted(faults["start"].to_numpy(), self._ends + ROUNDING_SECONDS)
        is_healthy = ((begun == 0) | (latest_end[begun - 1] < self._starts))[:-1]
        is_healthy[:LEAD_CALLS] = False
        is_healthy[max(0, onset - LEAD_CALLS) : onset + LEAD_CALLS + 1] = False
        if onset < len(is_healthy):
            # Like with like: much happens around a reset that happens nowhere else.
            step, kind = self._calls["step"], self._calls["kind"]
            is_healthy &= step == step[onset] if step[onset] <= LEAD_CALLS else step > LEAD_CALLS
            is_healthy &= kind == kind[onset]
        return np.flatnonzero(is_healthy[:onset]), onset + np.flatnonzero(is_healthy[onset:])

    def matched(self, controls: Array, is_balanced: bool = True) -> Matched:
        windows = np.append(self._onset, controls)
        times, gaps = self._calls["time"] / 1e9, np.maximum(self._calls["gap"], 0) / 1e9
        # A gap ends as its call begins, which for a call of no length is also the window's edge.
        gap = Signal("gap", "a gap", LENGTH, times - ROUNDING_SECONDS, gaps, "s", MIN_WAIT)
        return Matched(self._stream, self._starts[windows], self._ends[windows], gap, is_balanced)


def _calls_around(data: RunData, stream: Stream, case: pd.Series, is_lone: bool) -> Columns:
    reach = _reach(data, stream, is_lone)
    length = min(np.nan_to_num(case["end"] - case["start"]), 3 * reach)
    end = case["start"] + (0 if is_lone else length + reach) + 1e-3
    calls = data.rows("calls", case["start"] - reach, end, stream.source)
    return select(calls, (calls["stream"] == stream.id) & (calls["kind"] != schema.OTHER))


def episodes(data: RunData, occurrences: pd.DataFrame) -> list[Matched]:
    """Of affected episodes in a row only the first is a case: the rest say nothing new."""
    found = []
    for stream_id, own in occurrences.groupby("stream_id"):
        table = data.episodes()
        table = table[(table["stream"] == stream_id) & (table["length"] > 0)]
        is_affected = table["episode"].isin(own["episode"].dropna()).to_numpy()
        starts, ends = table["start"].to_numpy(), table["end"].to_numpy()
        healthy = np.flatnonzero(~is_affected)
        for case in np.flatnonzero(is_affected & ~np.roll(is_affected, 1)):
            split = int(np.searchsorted(healthy, case))
            count = min(CONTROL_EPISODES_A_SIDE, split, len(healthy) - split)
            if count:
                rows = np.append(case, healthy[split - count : split + count])
                found.append(Matched(data.stream(stream_id), starts[rows], ends[rows]))
    return [found[position] for position in _spread(len(found))]


def _spread(count: int) -> list[int]:
    """Which of this many cases are looked at."""
    return [int(position) for position in np.linspace(0, count - 1, min(count, MAX_CASES)).round()]


@until_refresh
def _reach(data: RunData, stream: Stream, lone: bool) -> float:
    """Seconds."""
    table = data.episodes()
    own = table[table["stream"].to_numpy() == stream.id]
    seconds_a_step = (own["end"].max() - own["start"].min()) / max(1, own["length"].sum())
    steps = (
        CONTROL_STEPS_OF_A_LONE_ONSET
        if lone
        else np.clip(REACH_EPISODES * own["length"].mean(), *REACH_STEPS)
    )
    return float(seconds_a_step * steps) if len(own) else 0.0
