"""Pairs each onset or affected episode with healthy ones just before and just after it.

As many come from before as from after, so that a drift over time puts the case in the middle of
its controls and not at their top.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope.store import schema
from stepscope.store.schema import Array
from stepscope.store.streams import Stream
from stepscope_app.findings.signals import LENGTH, Signal
from stepscope_app.runs.data import RunData
from stepscope_app.runs.grouping import select

MOST_CASES = 40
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


def onsets(data: RunData, spans: pd.DataFrame, lone: bool) -> list[Matched]:
    random = np.random.default_rng(0)
    cases = spans.drop_duplicates(["stream_id", "start"])
    found = []
    for case in _spread(cases, MOST_CASES).itertuples():
        stream = data.stream(case.stream_id)
        reach = _reach(data, stream, lone)
        calls = data.rows(
            "calls",
            case.start - reach,
            case.start + (0 if lone else reach + min(case.end - case.start, 3 * reach)) + 1e-3,
            stream.source,
        )
        calls = select(calls, (calls["stream"] == stream.id) & (calls["kind"] != schema.OTHER))
        begins = calls["time"] / 1e9
        ends = begins + calls["duration"] / 1e9
        onset = int(np.searchsorted(ends, case.start + 5e-7))
        if not len(begins) or (onset >= len(begins) and not lone):
            continue
        # Each window runs from the return of an earlier call to that of its own.
        starts = ends[np.maximum(np.arange(len(ends) + 1) - LEAD_CALLS, 0)]
        ends = np.append(ends, case.start)
        own = spans[spans["stream_id"] == stream.id]
        latest = np.maximum.accumulate(own["end"].fillna(own["start"]).to_numpy())
        position = np.searchsorted(own["start"].to_numpy(), ends + 5e-7) - 1
        is_healthy = (position < 0) | (latest[position] < starts)
        is_healthy[-1] = False
        is_healthy[:LEAD_CALLS] = False
        is_healthy[max(0, onset - LEAD_CALLS) : onset + LEAD_CALLS + 1] = False
        if onset < len(begins):
            # Like with like: much happens around a reset that happens nowhere else.
            is_early = calls["step"] <= LEAD_CALLS
            is_healthy[:-1] &= (
                (calls["step"] == calls["step"][onset]) if is_early[onset] else ~is_early
            )
            is_healthy[:-1] &= calls["kind"] == calls["kind"][onset]
        before, after = (
            np.flatnonzero(is_healthy[:onset]),
            onset + np.flatnonzero(is_healthy[onset:]),
        )
        if lone:
            controls = before[-CONTROL_STEPS_OF_A_LONE_ONSET:]
        else:
            count = min(CONTROL_STEPS_A_SIDE, len(before), len(after))
            controls = np.concatenate(
                [random.choice(side, count, replace=False) for side in (before, after)]
            )
        if len(controls):
            rows = np.append(onset, controls).astype(int)
            gap = Signal(
                "gap", "a gap", LENGTH, begins, np.maximum(calls["gap"], 0) / 1e9, "s", 0.002
            )
            found.append(Matched(stream, starts[rows], ends[rows], gap))
    return found


def episodes(data: RunData, spans: pd.DataFrame) -> list[Matched]:
    """Of affected episodes in a row only the first is a case: the rest say nothing new."""
    found = []
    for stream_id, own in spans.groupby("stream_id"):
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
    return [
        found[index] for index in _spread(pd.DataFrame(index=range(len(found))), MOST_CASES).index
    ]


def _spread(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    return rows if len(rows) <= most else rows.iloc[np.linspace(0, len(rows) - 1, most).astype(int)]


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
