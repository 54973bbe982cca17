"""Turns rows of digests into occurrences, and describes their pattern in words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from stepscope import words
from stepscope.store.layout import Host
from stepscope.store.positions import Position
from stepscope.store.processes import Process
from stepscope.store.schema import Array
from stepscope.store.streams import Stream
from stepscope_app.runs import imported, places
from stepscope_app.runs.data import RunData, until_refresh
from stepscope_app.runs.grouping import runs

# A step in this share of the cases is called the rule.
MOSTLY = 0.8
MOST_STRETCHES = 100


def of_streams(data: RunData, rows: pd.DataFrame, key: str | None = None) -> pd.DataFrame:
    """For rows whose `stream` is an id, and whose `key`, if they have one, is an image's number."""
    streams = [data.stream(stream) for stream in rows["stream"].unique().tolist()]
    keys: Any = key
    if key is None and "key" in rows:
        pairs = zip(rows["stream"].tolist(), rows["key"].tolist(), strict=True)
        keys = [data.image_name(*pair) for pair in pairs]
    return rows.assign(
        stream_id=rows["stream"],
        key=keys,
        host=rows["stream"].map({one.id: one.process.host.name for one in streams}),
        pid=rows["stream"].map({one.id: one.process.pid for one in streams}),
        stream=rows["stream"].map({one.id: one.name for one in streams}),
    )


def at_moment(
    data: RunData,
    start: float,
    end: float | None,
    process: Process | None = None,
    host: Host | None = None,
    key: str | None = None,
    stream: Stream | None = None,
) -> dict[str, Any]:
    """An occurrence that belongs to no stream, with the step that the run was at."""
    host = process.host if process else host
    span: dict[str, Any] = {"start": start, "end": end, "key": key, "host": host and host.name}
    span["pid"] = process and process.pid
    if data.record.imported is not None:  # Its only steps are of clips, which have no dates.
        return span
    stream = stream or places.stream_of(data, process, host)
    first = places.place_at(data, stream, start)
    if first is not None and first.time <= start + 1e-6:
        last = places.place_at(data, stream, end or start) or first
        span |= {"stream": first.stream.name, "stream_id": first.stream.id}
        span |= {"episode": first.episode, "first_step": first.step}
        span["last_step"] = last.step if last.episode == first.episode else None
    return span


def while_true(data: RunData, times: Array, mask: Array, host: Host) -> list[dict[str, Any]]:
    """An occurrence for each stretch of a host's samples in which the mask holds."""
    first, last = (times[rows[:MOST_STRETCHES]] for rows in runs(mask))
    return [at_moment(data, start, end, host=host) for start, end in zip(first, last, strict=True)]


def at_position(
    process: Process, position: Position | None, start: float, end: float | None
) -> dict[str, Any]:
    span: dict[str, Any] = {
        "start": start,
        "end": end,
        "host": process.host.name,
        "pid": process.pid,
    }
    if position is not None:
        stream = position.stream
        shown = stream.shown_as if stream.is_hidden and stream.shown_as else stream
        span |= {"stream": stream.name, "stream_id": shown.id, "episode": position.episode}
        span |= {"first_step": position.step, "last_step": position.step}
    return span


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


def within_episodes(spells: pd.DataFrame, episodes: pd.DataFrame, lead: int = 0) -> pd.DataFrame:
    """Adds `from_reset`, `to_end`, `terminated` and `is_over` to spells.

    `lead` is 1 for repeats, since the first frame of an episode cannot be one.
    """
    if "key" in spells:  # Not every step has a frame, so frames are counted by themselves.
        keys, position = ["stream", "key", "episode"], "index"
        begins, ends = episodes["index"], episodes["index"] + episodes["count"]
    else:
        keys, position = ["stream", "episode"], "first_step"
        begins, ends = 0, episodes["last_step"] + 1
    facts = episodes[[*keys, "terminated", "is_over"]]
    facts = facts.assign(episode_start=episodes["start"], begins=begins, ends=ends)
    merged = spells.merge(facts, on=keys)
    return merged.assign(
        from_reset=merged[position] <= merged["begins"] + lead,
        to_end=merged[position] + merged["count"] >= merged["ends"],
    )


def apart_from(spells: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """The spells of frames that do not begin within one of the others."""
    if spells.empty or others.empty:
        return spells
    keys = ["stream", "key"]
    pairs = pd.merge_asof(
        spells[[*keys, "index"]].assign(row=spells.index).sort_values("index"),
        others[[*keys, "index"]]
        .assign(stop=others["index"] + others["count"])
        .sort_values("index"),
        on="index",
        by=keys,
    )
    return spells.drop(pairs["row"][pairs["index"] < pairs["stop"]])


def rewards_during(data: RunData, spell: Any) -> Array:
    """The distinct rewards of a spell's steps, but for those that lead into it and out of it."""
    calls = data.rows("calls", spell.start, spell.end, data.stream(spell.stream).source)
    is_inside = (calls["stream"] == spell.stream) & (calls["transitions"] > 0)
    rewards = calls["reward"][is_inside][2:-2]
    return np.unique(rewards[np.isfinite(rewards)])


def names_of(streams: list[Stream], most: int = 4) -> str:
    """In the order of their numbers: their ids are random."""
    names = sorted({stream.name for stream in streams}, key=lambda name: (len(name), name))
    return words.listing(names, most) + on_hosts([stream.process for stream in streams])


def on_hosts(processes: list[Process]) -> str:
    """As in " on node-b". Nothing in a run with one host."""
    hosts = sorted({process.host.name for process in processes if process.is_among_hosts})
    return f" on {words.listing(hosts, 3)}" if hosts else ""


def episode_share(data: RunData, spells: pd.DataFrame, names: bool = True) -> str:
    """As in "in 10 of 205 episodes (4.9%), first at episode 195, step 87"."""
    groups = {data.stream(stream).group for stream in spells["stream"].unique().tolist()}
    peers = [stream.id for stream in data.record.streams.values() if stream.group in groups]
    episodes = data.episodes()[data.episodes()["stream"].isin(peers)]
    affected = len(spells.drop_duplicates(["stream", "episode"]))
    total = max(affected, int((episodes["length"] > 0).sum()))
    earliest = spells[spells["start"] == spells["start"].min()]
    episode, step = int(earliest["episode"].iloc[0]), int(earliest["first_step"].iloc[0])
    text = f"in {affected:,} of {words.count(total, 'episode')}"
    text += f" ({words.percent(affected / total)})" if total >= 10 else ""
    if names and len(data.record.streams) > 1:
        streams = [data.stream(stream) for stream in spells["stream"].unique().tolist()]
        text += f", in {names_of(streams, 3)}"
    return f"{text}, {'first ' if len(spells) > 1 else ''}at episode {episode:,}, step {step:,}"


def spoilt_share(data: RunData, spells: pd.DataFrame) -> float:
    steps = (spells["last_step"] - spells["first_step"].clip(lower=1) + 1).groupby(
        [spells[name] for name in ("stream", "episode", "first_step")]
    )
    return min(1.0, float(steps.max().sum()) / max(1, data.step_count()))


def course(data: RunData, spells: pd.DataFrame, state: str) -> str:
    """How spells with `from_reset` and `to_end` begin and end, as in "turn black mid-episode"."""
    from_reset, to_end = spells["from_reset"].mean() >= MOSTLY, spells["to_end"].mean() >= MOSTLY
    beginning = f"are {state} from reset" if from_reset else f"turn {state} mid-episode"
    if not to_end:
        limit = "up to " if spells["count"].nunique() > 1 else ""
        return f"{beginning} for {limit}{words.count(spells['count'].max(), 'frame')}"
    is_cured = _is_cured_by_reset(data, spells)
    if from_reset:
        is_never_cured = len(is_cured) > 0 and not is_cured.any()
        return f"{beginning} to the episode's end{', and no reset cures it' * is_never_cured}"
    if not len(is_cured):
        return f"{beginning} and stay {state}"
    ending = " until reset" if is_cured.mean() >= 0.5 else ", also after reset"
    return f"{beginning} and stay {state}{ending}"


def _is_cured_by_reset(data: RunData, spells: pd.DataFrame) -> Array:
    """For each spell that lasted until a reset: whether the next episode began well."""
    latest = data.episodes().groupby("stream")["episode"].max()
    followed = spells[spells["to_end"] & (spells["episode"] < spells["stream"].map(latest))]
    successors = pd.MultiIndex.from_arrays([followed["stream"], followed["episode"] + 1])
    begun_badly = pd.MultiIndex.from_frame(spells.loc[spells["from_reset"], ["stream", "episode"]])
    is_cured: Array = ~successors.isin(begun_badly)
    return is_cured


def frames_of(names: list[str]) -> str:
    """The subject of a sentence about these images."""
    if names == ["observation"]:
        return "Frames"
    return "Rendered frames" if names == ["render"] else f"Frames of {words.listing(names)}"


def image_names(data: RunData, spells: pd.DataFrame) -> list[str]:
    pairs = spells[["stream", "key"]].drop_duplicates()
    return sorted({data.image_name(stream, key) for stream, key in pairs.to_numpy().tolist()})


def pattern(data: RunData, spells: pd.DataFrame, state: str) -> str:
    """The sentences that say what happens to the frames, where, and how much is spoilt."""
    subject = frames_of(image_names(data, spells)) if "key" in spells else "Observations"
    return (
        f"{subject} {course(data, spells, state)}, {episode_share(data, spells)}."
        f" That is {words.percent(spoilt_share(data, spells))} of the steps."
    )


def when(data: RunData, occurrence: dict[str, Any]) -> str:
    """As in "at episode 3, step 87", or by the clock where the run has no steps."""
    if data.record.imported is not None and pd.isna(occurrence.get("first_step")):
        return imported.describe_moment(data, data.record.imported, occurrence["start"])
    if pd.isna(occurrence.get("episode")):
        return f"{words.duration(occurrence['start'] - data.span()[0])} into the run"
    stream = f" of {occurrence['stream']}" if len(data.record.streams) > 1 else ""
    if occurrence.get("host") and any(one.is_among_hosts for one in data.record.processes):
        stream += f" on {occurrence['host']}"
    return f"at episode {occurrence['episode']:,}, step {occurrence['first_step']:,}{stream}"


def sort_of(process: Process) -> str:
    """Such as "worker". Processes of one sort share a finding."""
    return process.label.partition(" ")[0]


def who(process: Process, capital: bool = False) -> str:
    return f"{process.title[0].upper()}{process.title[1:]}" if capital else process.title
