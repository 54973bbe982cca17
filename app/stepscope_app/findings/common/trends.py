"""Tells steady growth from a warm-up, a single jump or noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope.runinfo.processes import Process
from stepscope.store.schema import Array
from stepscope_app.data import digests
from stepscope_app.data.grouping import begins_group, reduce_groups
from stepscope_app.data.run_data import RunData

BLOCKS = 8
MIN_SAMPLES = 5
# Programs load and allocate as they start.
WARM_UP_SHARE = 0.2
# Seconds that a process with no env is given for that, if it begins while the run is at work.
STARTING_SECONDS = 10
# Growth is steady if this share of the blocks has a fair part of it, the last two among them.
STEADY_SHARE = 0.7
FAIR_PART = 0.2
# A block with over this share of the growth is a jump, and the rest must be enough by itself.
JUMP_SHARE = 0.5
# Loading a model or opening an env is one jump, though it takes seconds. So a pause between two
# calls gives one sample in this many seconds.
LOADING_SECONDS = 10
# With fewer resets, a rate is given for each step.
MIN_RESETS = 3
# A pace is judged in this many blocks. One counts as slow from this factor on.
PACE_BLOCKS = 10
SLOW_FACTOR = 1.5
# A slowing is gradual if this share of the blocks has this part of it.
GRADUAL_SHARE, GRADUAL_PART = 0.6, 0.03


class Growth(NamedTuple):
    start: float
    end: float
    amount: float
    level: float  # at the end

    @property
    def rate(self) -> float:
        return self.amount / (self.end - self.start)


def steady_growth(times: Array, values: Array, least: float) -> Growth | None:
    """Growth of at least `least` that still goes on: over the whole run, or else its later part."""
    for skipped in (WARM_UP_SHARE, 0.5, 0.75):
        later = times >= times[0] + skipped * np.ptp(times) if len(times) else times > 0
        growth = _growth(times[later], values[later], least) if later.sum() >= MIN_SAMPLES else None
        if growth is not None:
            return growth
    return None


def growth_at_work(
    data: RunData, times: Array, values: Array, least: float, process: Process | None = None
) -> Growth | None:
    """Steady growth that is more than a slow load, in a pause of the process or else the run."""
    progress, slow = data.table(digests.PROGRESS), data.table(digests.SLOW_CALLS)
    own = [one.source for one in data.record.streams.values() if one.process is process]
    if progress["source"].isin(own).any():
        progress, slow = progress[progress["source"].isin(own)], slow[slow["source"].isin(own)]
    knots = np.sort(progress["time"].to_numpy())
    pauses = np.searchsorted(knots, slow["start"] + slow["seconds"] / 2)
    stretch = np.searchsorted(knots, times)
    slot = (times - np.append(0.0, knots)[stretch]) // LOADING_SECONDS
    first = np.flatnonzero(begins_group(stretch, slot) | ~np.isin(stretch, pauses))
    return steady_growth(times[first], reduce_groups(np.minimum, values, first), least)


def _growth(times: Array, values: Array, least: float) -> Growth | None:
    edges = np.linspace(times[0], times[-1], min(BLOCKS, len(times)) + 1)[:-1]
    first = np.unique(np.searchsorted(times, edges))
    # The floor of each block: what is freed again is no leak.
    floors = np.minimum.reduceat(values, first)
    steps = np.diff(floors)
    amount = float(floors[-1] - floors[0])
    if len(steps) < 3 or amount < least * len(steps) / len(floors):
        return None
    if steps.max() > JUMP_SHARE * amount and amount - steps.max() < least:
        return None
    is_fair = steps >= FAIR_PART * amount / len(steps)
    if is_fair.mean() < STEADY_SHARE or not is_fair[-2:].any():
        return None
    return Growth(float(times[0]), float(times[first[-1]]), amount, float(values[-1]))


def is_gradual(levels: Array, early: float, late: float) -> bool:
    return bool((np.diff(levels) > GRADUAL_PART * (late - early)).mean() >= GRADUAL_SHARE)


def while_working(data: RunData, samples: pd.DataFrame, column: str) -> tuple[Array, Array]:
    """Times and values from the run's first step to its last: before, it loads; after, it frees."""
    times, values = samples["time"].to_numpy(), samples[column].to_numpy(float)
    keep = ~np.isnan(values)
    progress = data.table(digests.PROGRESS)["time"]
    if len(progress):
        keep &= (times >= progress.min()) & (times <= progress.max())
    return times[keep], values[keep]


def once_started(data: RunData, process: Process, column: str) -> tuple[Array, Array]:
    """The same for one process, without its own imports if it began later than the others."""
    times, values = while_working(data, data.process_samples()[process], column)
    opened = [one.opened for one in data.record.streams.values() if one.process is process]
    is_late = process.start > data.table(digests.PROGRESS)["time"].min()
    ready = process.start + STARTING_SECONDS if is_late else process.start
    has_started = times >= min(opened, default=ready)
    return times[has_started], values[has_started]


def work_during(
    data: RunData, process: Process, start: float, end: float
) -> tuple[int, int, Array]:
    """Steps, resets and the times of resets: the process's own, or the run's if it has no env."""
    own = [stream for stream in data.record.streams.values() if stream.process is process]
    episodes = data.episodes()
    if own:
        episodes = episodes[episodes["stream"].isin([stream.counted_as.id for stream in own])]
    overlap = episodes["end"].clip(upper=end) - episodes["start"].clip(lower=start)
    share = (overlap / (episodes["end"] - episodes["start"]).clip(lower=1e-9)).clip(0, 1)
    resets = np.sort(episodes["start"][episodes["start"].between(start, end)].to_numpy())
    return int((episodes["length"] * share).sum()), len(resets), resets
