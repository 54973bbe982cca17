"""Frames of one constant, or nearly constant, colour."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope import rules
from stepscope_app.findings import spans
from stepscope_app.findings.model import ERROR, INFO, Finding
from stepscope_app.runs import frames_digest
from stepscope_app.runs.data import RunData

ADVICE = (
    "Look at the frames on both sides of the onset. Black frames from an offscreen renderer mostly"
    " mean that its GL context was lost: to another env that rendered or closed, to another"
    " thread, or to a fork. `watch(env, on_anomaly=...)` lets the loop react."
)
BRIEF_ADVICE = "Some games do this between rooms or lives. If yours should not, look at the frames."


@dataclass(frozen=True)
class Limits:
    # Frames. Games go blank for a moment between scenes, and come back by themselves.
    brief_frames: int = 12
    # Share of episodes. A longer blank that nearly all episodes have and survive is a transition.
    usual_share: float = 0.7
    usual_frames: int = 32


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    episodes = spans.image_episodes(data)
    spells = data.frame_spells()
    spells = spells[spells["state"] == frames_digest.BLANK]
    spells = pd.concat([spells, _faint_from_the_start(data, episodes)], ignore_index=True)
    if spells.empty:
        return
    spells = spans.within_episodes(spells, episodes)
    totals = {(group, name): len(rows) for group, name, rows in spans.by_group(data, episodes)}
    is_fault = pd.concat(
        _is_fault(rows, totals[group, name], limits)
        for group, name, rows in spans.by_group(data, spells)
    ).sort_index()
    for rows, severity, advice in (
        (spells[is_fault], ERROR, ADVICE),
        (spells[~is_fault], INFO, BRIEF_ADVICE),
    ):
        if len(rows):
            summary = spans.pattern(data, rows, _colour(rows["brightness"]))
            evidence = {"spoilt_share": spans.spoilt_share(data, rows)}
            yield Finding(
                "blank_frames", severity, summary, advice, spans.of_streams(data, rows), evidence
            )


def _is_fault(spells: pd.DataFrame, episodes: int, limits: Limits) -> pd.Series:
    length, recovers = spells["count"], ~spells["to_end"]
    longer = spells[recovers & (length > limits.brief_frames) & (length <= limits.usual_frames)]
    affected = len(longer.drop_duplicates(["stream", "episode"]))
    is_usual = len(longer) >= 3 and affected >= limits.usual_share * episodes
    harmless = limits.usual_frames if is_usual else limits.brief_frames
    # An episode that was cut off while blank, where nothing like it ever passed by itself.
    passed = (
        length[recovers & (length <= harmless)].max()
        if (recovers & (length <= harmless)).any()
        else 0
    )
    is_cut_off = (
        spells["to_end"] & spells["is_over"] & ~spells["terminated"] & (length > max(1, passed))
    )
    is_whole = spells["from_reset"] & spells["to_end"] & (length > max(2, passed))
    is_fault = (length > harmless) | is_cut_off | is_whole
    # Once the fault is known, a short spell that runs into a reset is the same fault.
    return is_fault | (spells["to_end"] & (is_fault & spells["to_end"]).any() & (length > passed))


def _faint_from_the_start(data: RunData, episodes: pd.DataFrame) -> pd.DataFrame:
    """An image that was never more than faint noise had no contrast to lose while recording."""
    bins, histogram = data.part("frames", "bins"), data.part("frames", "histogram")
    faint = [episodes.iloc[:0].assign(brightness=0)]
    for (stream, key), rows in episodes.groupby(["stream", "key"]):
        widest = rows["widest"].max()
        if not 0 < widest <= rules.BLANK_SPREAD or rows["repeats"].any() or rows["blanks"].any():
            continue
        own = bins[(bins["stream"] == stream) & (bins["key"] == key)]
        rough = histogram[
            (histogram["stream"] == stream)
            & (histogram["key"] == key)
            & (histogram["measure"] == 0)
        ]
        is_noise = np.average(rough["value"], weights=rough["count"]) / 4 >= widest / 12
        is_steady = int(own["brightest"].max()) - int(own["darkest"].min()) <= 1 + widest / 4
        shape = data.images().get((data.stream(stream).source, key), {}).get("shape", [])
        if is_noise and is_steady and rows["count"].sum() > 10 and np.prod(shape) >= 32 * 32:
            faint.append(rows.assign(brightness=own["brightest"].max()))
    return pd.concat(faint)[
        [
            "stream",
            "key",
            "episode",
            "first_step",
            "last_step",
            "index",
            "count",
            "start",
            "end",
            "brightness",
        ]
    ]


def _colour(brightness: pd.Series) -> str:
    if (brightness <= rules.BLANK_SPREAD).all():
        return "black"
    return "white" if (brightness >= 255 - rules.BLANK_SPREAD).all() else "blank"
