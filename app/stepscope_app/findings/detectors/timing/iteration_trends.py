"""Measures whether the iterations or episodes of an imported run have become slower."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope_app.data import digests
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.trends import PACE_BLOCKS, SLOW_FACTOR, is_gradual
from stepscope_app.findings.detectors.timing import iterations

MIN_ITERATIONS = 9
# The pace is taken for each step if more than this share of the laps give their steps.
COUNTED_SHARE = 0.9
# The steps after which off-policy learners usually begin, and the share by which that is missed.
WARM_UP_STEPS = (1e3, 2e3, 5e3, 1e4, 2e4, 2.5e4, 5e4, 8e4, 1e5)
WARM_UP_TOLERANCE = 0.03


class Slowing(NamedTuple):
    rows: pd.DataFrame  # the laps from its beginning on
    early: float  # seconds a step, or a lap where steps are unknown
    late: float
    lost: float
    has_steps: bool
    is_warm_up: bool  # It came in one go, where learning may have begun.


def slowing(data: RunData, own: iterations.Laps, factor: float) -> Slowing | None:
    rows = own.rows.assign(seconds=own.rows["seconds"].mask(own.rows["is_odd"], own.rows["usual"]))
    has_steps = bool((rows["steps"] > 0).mean() > COUNTED_SHARE)
    rows = rows[rows["steps"] > 0] if has_steps else rows.assign(steps=1.0)
    if len(rows) < MIN_ITERATIONS:
        return None
    # Sums, since times may be whole seconds and updates fall into some laps only.
    block = np.arange(len(rows)) * min(PACE_BLOCKS, len(rows) // 2) // len(rows)
    sums = rows.groupby(block)[["seconds", "steps"]].sum()
    a_step, a_lap = sums["seconds"] / sums["steps"], sums["seconds"] / np.bincount(block)
    early, late = a_step.iloc[:3].median(), a_step.iloc[-2:].min()
    # Longer episodes take longer, and shorter ones spend more of each step on their reset.
    has_grown = a_lap.iloc[-2:].min() >= SLOW_FACTOR * a_lap.iloc[:3].median()
    if not (early > 0 and late >= factor * early and has_grown):
        return None
    # It begins at the lap from which on the laps are nearer to the slow pace than to the quick one.
    last_quick = np.flatnonzero(a_step <= SLOW_FACTOR * early).max()
    near = (block == last_quick) | (block == last_quick + 1)
    beyond = (rows["seconds"] - np.sqrt(early * a_step.iloc[last_quick + 1]) * rows["steps"])[near]
    slow = rows.loc[beyond.iloc[::-1].cumsum().idxmax() :]
    lost = float(slow["seconds"].sum() - early * slow["steps"].sum())
    is_warm_up = not is_gradual(a_step.to_numpy(), early, late) and _may_begin_learning(
        data, own, slow
    )
    return Slowing(slow, early, late, lost, has_steps, is_warm_up)


def _may_begin_learning(data: RunData, own: iterations.Laps, slow: pd.DataFrame) -> bool:
    """A table of iterations shows the first loss. One of episodes has only the count of steps."""
    if own.stream is None:
        logged = data.table(digests.METRIC_BINS).groupby("name")["start"].min()
        losses = logged[["loss" in data.record.names.get(one, "").lower() for one in logged.index]]
        return bool(losses.min() >= own.rows["end"].loc[max(0, slow.index[0] - 2)])
    episodes = data.episodes()[data.episodes()["stream"] == own.stream]
    steps = episodes["length"][episodes["episode"] < slow["number"].iloc[0]].sum()
    counts = np.multiply.outer(
        [steps, steps * len(data.record.streams)], 1 / np.array(WARM_UP_STEPS)
    )
    return bool((np.abs(counts - 1) < WARM_UP_TOLERANCE).any())
