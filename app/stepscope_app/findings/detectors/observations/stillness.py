"""Learns how long a stream holds still when nothing is wrong."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope import rules
from stepscope.store.schema import Array
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.detectors.observations import span_tables

# The lengths of chance spells form an unbroken range: each is within this factor of a shorter one.
ORDINARY_FACTOR = 1.4
# Spells are of one length within this share of it, or one frame.
ALIKE_SHARE = 0.1
MIN_ALIKE = 3
# Spells of one length that fill this share of the frames, several an episode, are its rhythm.
RHYTHM_SHARE = 0.25
# A camera that is slower than the control loop repeats at least this share of its frames.
SLOW_CAMERA_SHARE = 0.4


@dataclass(frozen=True)
class Habits:
    ordinary: int  # the longest spell that is surely usual
    longest: int  # the longest that may well be
    never_repeats: bool
    is_slow_camera: bool
    is_routine: pd.Series  # for each spell: whether it is the env's loading, ending or rhythm


def habits(
    data: RunData, spells: pd.DataFrame, episodes: pd.DataFrame, floor: float, usual_share: float
) -> Habits:
    """From the still spells of `episodes`. Any spell shorter than `floor` is usual."""
    length, frames = spells["count"], episodes["count"].sum()
    midway = spells[~spells["to_end"] & ~spells["from_reset"]]
    lengths = midway["count"].to_numpy()
    alike = _count_alike(lengths, lengths)
    is_rhythm = (alike * lengths >= RHYTHM_SHARE * frames) & (alike >= 3 * len(episodes))
    is_rhythm &= alike >= 2 * MIN_ALIKE
    rhythm = int(lengths[is_rhythm].max(initial=0))
    recurring = midway[(alike >= max(MIN_ALIKE, usual_share * len(episodes))) & ~is_rhythm]
    longest = _top_of_range(lengths, rhythm, floor, rules.FROZEN_FACTOR)
    longest = max(longest, _longest_tune(data, recurring))
    changes = frames - episodes["repeats"].sum() - len(episodes)
    short = lengths[lengths <= 2 * np.median(lengths)] if len(lengths) else lengths
    is_slow_camera = short.sum() >= SLOW_CAMERA_SHARE * (short.sum() + changes) > 0
    is_slow_camera = is_slow_camera and np.ptp(short) <= 1
    return Habits(
        ordinary=_top_of_range(lengths, rhythm, floor, ORDINARY_FACTOR),
        longest=int(short.max()) if is_slow_camera else longest,
        never_repeats=longest == 0 and changes >= rules.FROZEN_HISTORY,
        is_slow_camera=is_slow_camera,
        is_routine=(length <= rhythm)
        | _is_loading(spells, len(episodes), usual_share)
        | _is_ending(spells, episodes["terminated"].sum(), usual_share),
    )


def _top_of_range(lengths: Array, start: int, floor: float, factor: float) -> int:
    top = start
    for length in np.unique(lengths[lengths > start]).tolist():
        if length >= max(floor, factor * top):
            break
        top = length
    return top


def _count_alike(lengths: Array, among: Array) -> Array:
    ordered, slack = np.sort(among), np.maximum(1, ALIKE_SHARE * lengths)
    up_to = np.searchsorted(ordered, lengths + slack, "right")
    counts: Array = up_to - np.searchsorted(ordered, lengths - slack)
    return counts


def _longest_tune(data: RunData, recurring: pd.DataFrame) -> int:
    """A pause that most episodes have, always as long, and during which nothing is earned."""
    for spell in recurring.nlargest(1, "count").itertuples():
        if not span_tables.rewards_during(data, spell).any():
            return int(spell.count)
    return 0


def _is_loading(spells: pd.DataFrame, episodes: int, usual_share: float) -> pd.Series:
    """A start that most episodes have, at least half as long."""
    is_start = spells["from_reset"] & ~spells["to_end"]
    begun = episodes - (spells["from_reset"] & spells["to_end"]).sum()
    starts = np.sort(spells["count"][is_start])
    as_long = len(starts) - np.searchsorted(starts, spells["count"] / 2)
    return is_start & (as_long >= usual_share * max(1, begun))


def _is_ending(spells: pd.DataFrame, terminated: int, usual_share: float) -> pd.Series:
    """A "game over" that most episodes end with, always as long."""
    is_end = spells["to_end"] & ~spells["from_reset"] & spells["terminated"]
    lengths = spells["count"].to_numpy()
    alike = _count_alike(lengths, lengths[is_end])
    is_short = lengths < rules.FROZEN_FLOOR_WITH_REPEATS
    return is_end & is_short & (alike >= max(2, usual_share * terminated))
