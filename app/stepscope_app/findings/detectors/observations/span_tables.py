"""Relates spans, the runs of like frames or steps, to their episodes and to each other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from stepscope.store.schema import Array
from stepscope_app.data.run_data import RunData, until_refresh


def by_group(data: RunData, rows: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Streams that share a name share their habits: the name, the image's name, and their rows."""
    columns = ["stream", "key"] if "key" in rows else ["stream"]
    pools: dict[tuple[str, str], list[Any]] = {}
    for identity, positions in rows.groupby(columns).indices.items():
        stream, *key = identity if isinstance(identity, tuple) else (identity,)
        name = data.image_name(int(stream), int(key[0])) if key else ""
        pools.setdefault((data.stream(int(stream)).group, name), []).append(positions)
    for (group, name), parts in pools.items():
        yield group, name, rows if len(pools) == 1 else rows.iloc[np.concatenate(parts)]


@until_refresh
def image_episodes(data: RunData) -> pd.DataFrame:
    """Each image's episodes, with how the episode ended."""
    ends = data.episodes()[["stream", "episode", "terminated"]].assign(is_over=is_over(data))
    merged = data.frame_episodes().merge(ends, how="left", on=["stream", "episode"])
    return merged.assign(
        terminated=merged["terminated"].eq(True), is_over=merged["is_over"].eq(True)
    )


@until_refresh
def is_over(data: RunData) -> pd.Series:
    """For each of `data.episodes()`: whether it has ended, by its flags or by a reset."""
    episodes = data.episodes()
    has_successor = episodes["stream"].duplicated(keep="last")
    return episodes["terminated"] | episodes["truncated"] | has_successor


def within_episodes(spans: pd.DataFrame, episodes: pd.DataFrame, lead: int = 0) -> pd.DataFrame:
    """Adds `from_reset`, `to_end`, `terminated` and `is_over` to spans.

    `lead` is 1 for repeats, since the first frame of an episode cannot be one.
    """
    if "key" in spans:  # Not every step has a frame, so frames are counted by themselves.
        keys, position = ["stream", "key", "episode"], "index"
        begins, ends = episodes["index"], episodes["index"] + episodes["count"]
    else:
        keys, position = ["stream", "episode"], "first_step"
        begins, ends = 0, episodes["last_step"] + 1
    facts = episodes[[*keys, "terminated", "is_over"]]
    facts = facts.assign(episode_start=episodes["start"], begins=begins, ends=ends)
    merged = spans.merge(facts, on=keys)
    return merged.assign(
        from_reset=merged[position] <= merged["begins"] + lead,
        to_end=merged[position] + merged["count"] >= merged["ends"],
    )


def apart_from(spans: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """The spans of frames that do not begin within one of the others."""
    if spans.empty or others.empty:
        return spans
    keys = ["stream", "key"]
    pairs = pd.merge_asof(
        spans[[*keys, "index"]].assign(row=spans.index).sort_values("index"),
        others[[*keys, "index"]]
        .assign(stop=others["index"] + others["count"])
        .sort_values("index"),
        on="index",
        by=keys,
    )
    return spans.drop(pairs["row"][pairs["index"] < pairs["stop"]])


def rewards_during(data: RunData, span: Any) -> Array:
    """The distinct rewards of a span's steps, but for those that lead into it and out of it."""
    calls = data.rows("calls", span.start, span.end, data.stream(span.stream).source)
    is_inside = (calls["stream"] == span.stream) & (calls["transitions"] > 0)
    rewards = calls["reward"][is_inside][2:-2]
    return np.unique(rewards[np.isfinite(rewards)])
