"""The x axis that all lanes share: the run's age, its steps so far, or its episodes so far."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.store.schema import Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.contents import Has
from stepscope_app.data.imported import iterations
from stepscope_app.data.run_data import RunData, until_refresh

LABELS = {
    "time": "time since the start",
    "step": "steps since the start",
    "line": "lines or rows of the file",
    "episode": "episodes since the start",
}
# Up to this many episodes, each one's start is placed exactly.
MAX_EXACT_EPISODES = 20_000


@dataclass(frozen=True)
class Axis:
    """A rising line through points of time and x. Between them, steps are taken to come evenly."""

    times: Array
    positions: Array

    def x(self, times: Array | float) -> Array:
        return np.asarray(np.interp(times, self.times, self.positions))

    def time(self, x: float) -> float:
        return float(np.interp(x, self.positions, self.times))


def units_of(data: RunData) -> list[str]:
    """Those that the run has."""
    if data.has(Has.STEPS):
        return ["time", "step", "episode"]
    known = {"time": True, "step": data.step_count(), "episode": len(data.episodes())}
    return [unit for unit, is_known in known.items() if is_known and data.has(Has.CLOCK)]


def _progress_by_laps(data: RunData) -> Columns:
    """For an imported run: by its episodes, or else its iterations."""
    episodes, laps = data.episodes(), iterations(data)
    if len(episodes):
        times, steps = episodes["end"], episodes["length"]
    else:
        times, steps = laps["end"], laps["steps"].fillna(0)
    resets = np.full(len(times), int(len(episodes) > 0))
    return {"time": times.to_numpy(float), "steps": steps.to_numpy(float), "resets": resets}


@until_refresh
def axis_of(data: RunData, unit: str) -> Axis:
    start, end = data.time_range()
    progress = data.digest(digests.PROGRESS)
    if not data.has(Has.CLOCK):
        return Axis(np.array([-1e12, 1e12]), np.array([-1e12, 1e12]))
    if not len(progress["time"]):
        progress = _progress_by_laps(data)
    order = np.argsort(progress["time"], kind="stable")
    times, counts = (
        progress["time"][order],
        np.cumsum(progress["steps" if unit == "step" else "resets"][order]),
    )
    if unit == "time" or not len(times) or not counts[-1]:
        reach = 10 * (end - start) + 60
        return Axis(np.array([start - reach, end + reach]), np.array([-reach, end - start + reach]))
    if unit == "episode" and counts[-1] <= MAX_EXACT_EPISODES:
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
