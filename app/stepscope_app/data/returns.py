"""The returns and lengths of finished episodes, and their smoothed curves."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Array
from stepscope_app.data import digests, imported
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData, cached_on_disk, cached_until_refresh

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


Curves = dict[str, tuple[Curve, Curve]]  # of the return and the length, by name


@cached_until_refresh
def is_over(data: RunData) -> pd.Series:
    """Returns whether each of `data.episodes()` has ended, by its flags or by a reset."""
    episodes = data.episodes()
    has_successor = episodes["stream"].duplicated(keep="last")
    return episodes["terminated"] | episodes["truncated"] | has_successor


@cached_until_refresh
def is_evaluation(data: RunData) -> pd.Series:
    """Returns whether each of `data.episodes()` is one of evaluation."""
    streams = [one.id for one in data.record.streams.values() if one.is_evaluation]
    return data.episodes()["stream"].isin(streams)


@cached_until_refresh
def scores(data: RunData) -> pd.DataFrame:
    """Returns the framework's own `score` and `length` of each of `data.episodes()`, or NaN."""
    keys, stored = ["stream", "episode"], data.table(digests.SCORES)
    if stored.empty:
        return pd.DataFrame(np.nan, data.episodes().index, ["score", "length"])
    stored = stored.astype({"episode": "int64"}).drop_duplicates(keys)
    found = data.episodes()[keys].merge(stored, "left", keys)
    return found[["score"]].assign(length=found["length"].where(found["length"] > 0))


@cached_until_refresh
def finished_episodes(data: RunData) -> pd.DataFrame:
    """Returns the episodes that have ended, in order of `end`, with their scores."""
    episodes, own = data.episodes(), scores(data)
    is_known = ~episodes["lacks_reward"] & np.isfinite(episodes["reward"])
    rows = episodes[["stream", "episode", "start", "end", "length"]].assign(
        reward=episodes["reward"].where(is_known),
        score=own["score"].where(np.isfinite(own["score"])),
        scored_length=own["length"].fillna(episodes["length"]),
    )
    # A log holds only episodes that have ended.
    rows = rows[(is_over(data) | (not data.has(Has.STEPS))) & (episodes["length"] > 0)]
    return rows.sort_values("end", kind="stable", ignore_index=True)


@cached_until_refresh
def by_group(data: RunData, stream: Stream | None = None) -> dict[str, pd.DataFrame]:
    """Returns the finished episodes of one stream, or of each name, the main one first.

    Where the framework gives scores, they are the `reward`, and episodes without one are left out.
    """
    episodes = finished_episodes(data)
    if stream is not None:
        own = episodes[episodes["stream"] == stream.id]
        return {stream.name: _as_scored(own)} if len(own) else {}
    names = episodes["stream"].map({one.id: one.group for one in data.record.streams.values()})
    evaluation = {one.group for one in data.record.streams.values() if one.is_evaluation}
    groups = sorted(
        episodes.groupby(names), key=lambda one: (one[0] in evaluation, -one[1]["length"].sum())
    )
    return {name: _as_scored(rows) for name, rows in groups}


def _as_scored(episodes: pd.DataFrame) -> pd.DataFrame:
    scored = episodes[episodes["score"].notna()]
    if scored.empty:
        return episodes
    return scored.assign(reward=scored["score"], length=scored["scored_length"])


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


def curves(data: RunData, stream: Stream | None, limit: int) -> tuple[Curves, int]:
    """Returns the curves of the first few of `by_group`, and how many more there are."""
    return _curves(data, None if stream is None else stream.id, limit)


@cached_on_disk
def _curves(data: RunData, stream_id: int | None, limit: int) -> tuple[Curves, int]:
    groups = by_group(data, None if stream_id is None else data.stream(stream_id))
    first = itertools.islice(groups.items(), limit)
    found = {name: (curve(rows, "reward"), curve(rows, "length")) for name, rows in first}
    return found, len(groups) - len(found)


@cached_on_disk
def main_curve(data: RunData) -> tuple[Array, Array]:
    """Returns Unix times and the smoothed return of the envs with most steps, or a logged one."""
    for episodes in by_group(data).values():
        if episodes["reward"].notna().any():
            return curve(episodes, "reward")[:2]
    _, times, values = imported.logged_reward(data)
    return times, values
