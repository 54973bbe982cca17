"""The x axis that all lanes share: the run's age, its steps so far, or its episodes so far."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.store.schema import Array
from stepscope_app.runs.data import RunData, until_refresh

LABELS = {
    "time": "time since the start",
    "step": "steps since the start",
    "episode": "episodes since the start",
}
# Up to this many episodes, each one's start is placed exactly.
MOST_EXACT_EPISODES = 20_000


@dataclass(frozen=True)
class Axis:
    """A rising line through points of time and x. Between them, steps are taken to come evenly."""

    times: Array
    positions: Array

    def x(self, times: Array | float) -> Array:
        return np.asarray(np.interp(times, self.times, self.positions))

    def time(self, x: float) -> float:
        return float(np.interp(x, self.positions, self.times))


@until_refresh
def axis_of(data: RunData, unit: str) -> Axis:
    start, end = data.span()
    progress = data.parts("calls", "progress")
    order = np.argsort(progress["time"], kind="stable")
    times, counts = (
        progress["time"][order],
        np.cumsum(progress["steps" if unit == "step" else "resets"][order]),
    )
    if unit == "time" or not len(times) or not counts[-1]:
        reach = 10 * (end - start) + 60
        return Axis(np.array([start - reach, end + reach]), np.array([-reach, end - start + reach]))
    if unit == "episode" and counts[-1] <= MOST_EXACT_EPISODES:
        times = np.append(np.sort(data.episodes()["start"].to_numpy()), times[-1])
        counts = np.arange(len(times))
    times, counts = (
        np.concatenate([[start], times, [end]]),
        np.concatenate([[0], counts, counts[-1:]]),
    )
    # A trace of time keeps the line rising, so that it can be read both ways.
    return Axis(
        np.maximum.accumulate(times), counts + 1e-3 * (times - start) / max(end - start, 1e-9)
    )
