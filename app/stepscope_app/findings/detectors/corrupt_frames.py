"""Noise, a wrong row stride, half-drawn frames, and a new look as another env comes or goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope.store.schema import Array, Columns
from stepscope_app.findings import looks, spans
from stepscope_app.findings.model import ERROR, INFO, WARNING, Finding
from stepscope_app.runs import event_tables, frames_digest, merging
from stepscope_app.runs.data import RunData
from stepscope_app.runs.grouping import concatenate

NOISE, STRIDE, HALF_DRAWN = range(3)
STATES = {NOISE: "noisy", STRIDE: "sheared", HALF_DRAWN: "half-drawn"}
ADVICE = {
    NOISE: "The frame may be read before it is drawn, or from memory that was freed or never set.",
    STRIDE: "Rows are read with the wrong length: check the width, the channels and row alignment.",
    HALF_DRAWN: "The frame may be read while it is drawn: wait for the renderer to finish.",
}
NEW_LOOK_ADVICE = (
    "Envs in one process can draw into each other's GL context. Make this env's context current"
    " before it renders, or give each env its own process."
)


@dataclass(frozen=True)
class Limits:
    # Roughness is the mean distance of neighbouring pixels, each distance clipped at 32 levels.
    # Noise is this many times as rough as the stream's usual frames, and this many levels more.
    rough_factor: float = 2.5
    rough_margin: float = 5.0
    # Levels. No scene is this rough in both directions, so this needs no history.
    pure_noise: float = 22.0
    # A wrong stride makes a frame this many times rougher down than across.
    shear_factor: float = 2.0
    # Share of the frame's height that is black at the top or bottom, beyond what is usual.
    unpainted_share: float = 0.2
    # Frames. Games flash and wipe between scenes for a moment.
    brief_frames: int = 4
    # A new look changes the frame this many times more than 99% of the other steps do.
    new_look_factor: float = 3.0
    new_look_levels: float = 6.0


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    episodes = spans.image_episodes(data)
    bounds = _bounds(data, limits)
    found = [
        frames_digest.spells(state, rows, mask)
        for rows in looks.suspicious_frames(data, lambda maxima: _may_be_bad(maxima, bounds))
        for state, mask in _states(rows, bounds, limits).items()
    ]
    reported = episodes.iloc[:0]
    if found:
        spells = merging.merge_spells(concatenate(found), ["state", "stream", "key"])
        spells = spans.within_episodes(spells, episodes)
        for state, rows in spells.groupby("state"):
            is_sure = (rows["count"] > limits.brief_frames) | (state == NOISE)
            if state != NOISE:
                # A scene drifts into a new shape; a fault is there from one frame to the next.
                is_sure &= rows["is_sudden"] | (rows["from_reset"] & rows["to_end"])
            severity = (ERROR if state == NOISE else WARNING) if is_sure.any() else INFO
            rows = rows[is_sure] if is_sure.any() else rows[rows["is_sudden"]]
            if len(rows):
                reported = pd.concat([reported, rows]) if severity != INFO else reported
                summary = spans.pattern(data, rows, STATES[state])
                yield Finding(
                    "corrupt_frames",
                    severity,
                    summary,
                    ADVICE[state],
                    spans.of_streams(data, rows),
                    {"look": STATES[state]},
                )
    yield from _new_looks(data, reported, limits)


def _bounds(data: RunData, limits: Limits) -> pd.DataFrame:
    """For each image, the measures above which a frame is unlike the others."""
    usual = looks.quantiles(data, 0.25)
    spread = looks.quantiles(data, 0.45) - looks.quantiles(data, 0.05)
    rough = 4 * limits.rough_margin + limits.rough_factor * usual + 2 * spread
    bounds = np.minimum(rough, 4 * limits.pure_noise)[["rough_across", "rough_down"]]
    points = limits.unpainted_share * frames_digest.SKETCH_POINTS
    bounds["unpainted"] = usual["unpainted"] + points + 4 * spread["unpainted"]
    return bounds.where(looks.is_picture(data).reindex(bounds.index), np.inf, axis=0)


def _may_be_bad(maxima: pd.DataFrame, bounds: pd.DataFrame) -> bool:
    measures = ["rough_down", "unpainted"]
    return bool((maxima[measures] > bounds[measures].reindex(maxima.index)).any(axis=None))


def _states(rows: Columns, bounds: pd.DataFrame, limits: Limits) -> dict[int, Array]:
    own = bounds.reindex(pd.MultiIndex.from_arrays([rows["stream"], rows["key"].astype(np.int64)]))
    above = {name: (rows[name] > own[name].to_numpy()) & ~rows["is_blank"] for name in bounds}
    across, down = rows["rough_across"].astype(float), rows["rough_down"].astype(float)
    is_sheared = above["rough_down"] & (down > limits.shear_factor * across)
    # Noise differs from frame to frame too, which a fine texture does not.
    flickers = 4.0 * rows["change"] >= across / 2
    is_noise = _bridged(
        above["rough_across"] & above["rough_down"] & ~is_sheared & flickers,
        above["rough_across"] | above["rough_down"],
    )
    is_sheared = _bridged(is_sheared, down > own["rough_down"].to_numpy() / 1.5) & ~is_noise
    return {
        NOISE: is_noise,
        STRIDE: is_sheared,
        HALF_DRAWN: above["unpainted"] & ~is_noise & ~is_sheared,
    }


def _bridged(sure: Array, likely: Array) -> Array:
    """Each run of likely frames in which at least a third is sure: a sketch is a small sample."""
    run = np.cumsum(np.diff(likely, prepend=False) != 0)
    bridged: Array = likely & (3 * np.bincount(run, sure) >= np.bincount(run))[run]
    return bridged


def _new_looks(data: RunData, reported: pd.DataFrame, limits: Limits) -> Iterator[Finding]:
    events = event_tables.events(data)
    events = events[events["kind"].isin(["env_opened", "env_closed"])]
    abrupt = data.part("frames", "abrupt")
    if len(events) < 2 or abrupt.empty:
        return
    onsets = []
    for (stream_id, key), rows in abrupt.groupby(["stream", "key"]):
        stream = data.stream(stream_id)
        own = events[
            (events["pid"] == stream.process.pid) & (events["time"] > stream.opened + 1e-6)
        ]
        position = np.searchsorted(own["time"], rows["previous_time"])
        rows = rows.assign(event=position)[position < np.searchsorted(own["time"], rows["start"])]
        for row in rows.itertuples():
            usual = looks.usual_change(data, stream_id, key, row.begins_episode, row.change)
            is_known = (reported["stream"].eq(stream_id) & reported["index"].eq(row.index)).any()
            if (
                row.change >= max(limits.new_look_levels, limits.new_look_factor * usual)
                and not is_known
            ):
                onsets.append((row.Index, own["kind"].iloc[row.event]))
    if onsets:
        rows = abrupt.loc[[index for index, _ in onsets]]
        rows = looks.until_next_jump(abrupt, rows, spans.image_episodes(data))
        verbs = sorted(
            {"opens" if kind == "env_opened" else "closes" for _, kind in onsets}, reverse=True
        )
        summary = (
            f"{spans.frames_of(spans.image_names(data, rows))} take on a new look just as another"
            f" env {' or '.join(verbs)} in the same process, {spans.episode_share(data, rows)}."
        )
        yield Finding(
            "corrupt_frames",
            WARNING,
            summary,
            NEW_LOOK_ADVICE,
            spans.of_streams(data, rows),
            {"look": "new"},
        )
