"""The returns and lengths of finished episodes, and their smoothed curves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Array
from stepscope_app.data import imported
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData, cached_until_refresh

# Episodes. A curve is the mean of the latest tenth of the run, or of this many, as in most loggers.
MAX_WINDOW = 100
# A curve has at most this many points, so a long run is smoothed over more episodes.
MAX_POINTS = 1000
# The spread across envs runs between these quantiles of their means.
SPREAD = (0.1, 0.9)


class Curve(NamedTuple):
    """A running mean over `window` episodes at Unix `times`, with the spread across envs."""

    times: Array
    mean: Array
    low: Array  # NaN for a single env
    high: Array
    window: int


@cached_until_refresh
def finished_episodes(data: RunData) -> pd.DataFrame:
    """Returns `stream`, `episode`, `start`, `end`, `length` and `reward`, in order of `end`."""
    episodes = data.episodes()
    has_successor = episodes["stream"].duplicated(keep="last")
    # A log holds only episodes that have ended.
    is_over = episodes["terminated"] | episodes["truncated"] | has_successor
    rows = episodes[(is_over | (not data.has(Has.STEPS))) & (episodes["length"] > 0)]
    is_known = ~rows["lacks_reward"] & np.isfinite(rows["reward"])
    rows = rows[["stream", "episode", "start", "end", "length"]].assign(
        reward=rows["reward"].where(is_known)
    )
    return rows.sort_values("end", kind="stable", ignore_index=True)


@cached_until_refresh
def by_group(data: RunData, stream: Stream | None = None) -> dict[str, pd.DataFrame]:
    """Returns the finished episodes of one stream, or of each name, with the most steps first."""
    episodes = finished_episodes(data)
    if stream is not None:
        own = episodes[episodes["stream"] == stream.id]
        return {stream.name: own} if len(own) else {}
    names = episodes["stream"].map({one.id: one.group for one in data.record.streams.values()})
    return dict(sorted(episodes.groupby(names), key=lambda group: -group[1]["length"].sum()))


def curve(episodes: pd.DataFrame, column: str) -> Curve:
    """Returns the smoothed `reward` or `length` of finished episodes."""
    rows = episodes[episodes[column].notna()].reset_index(drop=True)
    stride = 1 + len(rows) // MAX_POINTS
    window = max(stride, min(len(rows) // 10, MAX_WINDOW), 1)
    picked = np.arange(len(rows) - 1, -1, -stride)[::-1]
    times = rows["end"].to_numpy()[picked]
    mean = rows[column].rolling(window, min_periods=1).mean().to_numpy()[picked]
    envs = rows["stream"].nunique()
    if envs < 2:
        unknown = np.full(len(times), np.nan)
        return Curve(times, mean, unknown, unknown, window)
    # Blocks are long enough for most envs to finish an episode in each.
    block = pd.Series(np.arange(len(rows)) // max(window, 2 * envs))
    env_means = rows[column].groupby([block, rows["stream"]]).mean().groupby(level=0)
    ends, middles = rows["end"].groupby(block).max(), rows[column].groupby(block).mean()
    low, high = (mean + np.interp(times, ends, env_means.quantile(q) - middles) for q in SPREAD)
    extremes = rows[column].min(), rows[column].max()
    return Curve(times, mean, np.clip(low, *extremes), np.clip(high, *extremes), window)


@cached_until_refresh
def main_curve(data: RunData) -> tuple[Array, Array]:
    """Returns Unix times and the smoothed return of the envs with most steps, or a logged one."""
    for episodes in by_group(data).values():
        if episodes["reward"].notna().any():
            return curve(episodes, "reward")[:2]
    _, times, values = imported.logged_reward(data)
    return times, values
