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
# The pace is taken for each step if more than this share of the intervals give their steps.
COUNTED_SHARE = 0.9
# The steps after which off-policy learners usually begin, and the share by which that is missed.
WARM_UP_STEPS = (1e3, 2e3, 5e3, 1e4, 2e4, 2.5e4, 5e4, 8e4, 1e5)
WARM_UP_TOLERANCE = 0.03


class Slowing(NamedTuple):
    rows: pd.DataFrame  # the intervals from its beginning on
    early: float  # seconds a step, or an interval where steps are unknown
    late: float
    lost: float
    has_steps: bool
    is_warm_up: bool  # It came in one go, where learning may have begun.


def slowing(data: RunData, series: iterations.Intervals, factor: float) -> Slowing | None:
    """Returns how the intervals have become `factor` times slower, or None if they have not."""
    rows = series.rows
    rows = rows.assign(seconds=rows["seconds"].mask(rows["is_outlier"], rows["usual"]))
    has_steps = bool((rows["steps"] > 0).mean() > COUNTED_SHARE)
    rows = rows[rows["steps"] > 0] if has_steps else rows.assign(steps=1.0)
    if len(rows) < MIN_ITERATIONS:
        return None
    # Sums, since times may be whole seconds and updates fall into some intervals only.
    block = np.arange(len(rows)) * min(PACE_BLOCKS, len(rows) // 2) // len(rows)
    sums = rows.groupby(block)[["seconds", "steps"]].sum()
    per_step, per_interval = sums["seconds"] / sums["steps"], sums["seconds"] / np.bincount(block)
    early, late = per_step.iloc[:3].median(), per_step.iloc[-2:].min()
    # Longer episodes take longer, and shorter ones spend more of each step on their reset.
    has_grown = per_interval.iloc[-2:].min() >= SLOW_FACTOR * per_interval.iloc[:3].median()
    if not (early > 0 and late >= factor * early and has_grown):
        return None
    # It begins where the intervals become nearer to the slow pace than to the quick one.
    last_quick = np.flatnonzero(per_step <= SLOW_FACTOR * early).max()
    near = (block == last_quick) | (block == last_quick + 1)
    middle_pace = np.sqrt(early * per_step.iloc[last_quick + 1])
    beyond = (rows["seconds"] - middle_pace * rows["steps"])[near]
    slow = rows.loc[beyond.iloc[::-1].cumsum().idxmax() :]
    lost = float(slow["seconds"].sum() - early * slow["steps"].sum())
    is_sudden = not is_gradual(per_step.to_numpy(), early, late)
    is_warm_up = is_sudden and _may_begin_learning(data, series, slow)
    return Slowing(slow, early, late, lost, has_steps, is_warm_up)


def _may_begin_learning(data: RunData, series: iterations.Intervals, slow: pd.DataFrame) -> bool:
    """Returns whether learning may begin there: by the first loss, or for episodes by the steps."""
    if series.stream is None:
        logged = data.table(digests.METRIC_BINS).groupby("name")["start"].min()
        losses = logged[["loss" in data.record.names.get(one, "").lower() for one in logged.index]]
        return bool(losses.min() >= series.rows["end"].loc[max(0, slow.index[0] - 2)])
    episodes = data.episodes()[data.episodes()["stream"] == series.stream]
    steps = episodes["length"][episodes["episode"] < slow["number"].iloc[0]].sum()
    ratios = np.outer([steps, steps * len(data.record.streams)], 1 / np.array(WARM_UP_STEPS))
    return bool((np.abs(ratios - 1) < WARM_UP_TOLERANCE).any())
