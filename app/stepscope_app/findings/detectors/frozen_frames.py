"""Frames, or observations without frames, that hold still for longer than their stream does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stepscope import rules
from stepscope.store.schema import Array
from stepscope_app.findings import spans
from stepscope_app.findings.model import ERROR, INFO, WARNING, Finding
from stepscope_app.runs import calls_digest, frames_digest
from stepscope_app.runs.data import RunData

ADVICE = (
    "The env goes on while its picture does not. Look for a renderer that lost its scene or ran"
    " out of memory, a simulator that stopped sending, or a stale buffer. `run.episodes()` marks"
    " these episodes as spoilt."
)
NOTE_ADVICE = (
    "Games hold still by design, and so do idle robots. If this one should not, look at the frames."
)

MOST_CHECKED_BY_REWARD = 100


@dataclass(frozen=True)
class Limits:
    # A still spell is usual if it is at most this many times longer than a shorter usual one.
    factor: float = rules.FROZEN_FACTOR
    # Frames. Nothing shorter is reported.
    frames: int = rules.FROZEN_FLOOR
    # A spell that only a reset ends is frozen at this many times the longest that passed by itself.
    factor_until_reset: float = 2.0
    # Share of episodes. What nearly every episode has at its start or end is the game's design.
    usual_share: float = 0.6
    # Share of frames. Where this many repeat, an agent that is stuck looks just like a freeze.
    often_still_share: float = 0.2


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    images = spans.image_episodes(data)
    still = data.frame_spells()
    yield from _detect(data, still[still["state"] == frames_digest.STILL], images, limits)
    episodes = data.episodes().assign(is_over=spans.is_over(data))
    episodes = episodes[~episodes["stream"].isin(images["stream"].unique())]
    still = data.call_spells()
    still = still[
        (still["problem"] == calls_digest.STILL) & still["stream"].isin(episodes["stream"].unique())
    ]
    yield from _detect(data, still, episodes.assign(count=episodes["length"] + 1), limits)


def _detect(
    data: RunData, still: pd.DataFrame, episodes: pd.DataFrame, limits: Limits
) -> Iterator[Finding]:
    if not (still["count"] >= limits.frames).any():
        return
    still = spans.within_episodes(still, episodes, lead=1)
    pools = {(group, name): rows for group, name, rows in spans.by_group(data, episodes)}
    judged = pd.concat(
        _judge(data, rows, pools[group, name], limits)
        for group, name, rows in spans.by_group(data, still)
    )
    faults = judged[judged["verdict"].isin([ERROR, WARNING])]
    for rows in (faults, judged[judged["verdict"] == INFO]):
        if len(rows):
            severity = ERROR if (rows["verdict"] == ERROR).any() else rows["verdict"].iloc[0]
            rows = _with_first_frame(rows)
            summary = spans.pattern(data, rows, "still" if severity == INFO else "frozen")
            evidence = {"spoilt_share": spans.spoilt_share(data, rows)}
            if "hash" in rows and len(rows) > 1 and rows["hash"].nunique() == 1:
                summary += " It is the same picture each time."
            advice = NOTE_ADVICE if severity == INFO else ADVICE
            yield Finding(
                "frozen_frames", severity, summary, advice, spans.of_streams(data, rows), evidence
            )


def _judge(
    data: RunData, spells: pd.DataFrame, episodes: pd.DataFrame, limits: Limits
) -> pd.DataFrame:
    length, from_reset, to_end = spells["count"], spells["from_reset"], spells["to_end"]
    passing = ~to_end & ~from_reset
    usual = _longest_usual(length[passing], limits)
    changed = int((episodes["count"] - episodes["repeats"]).sum())
    surely = rules.frozen_limit(usual, changed) * limits.frames / rules.FROZEN_FLOOR
    is_long = length >= max(limits.frames, limits.factor * usual)

    is_intro = (
        from_reset
        & ~to_end
        & _is_common(
            length, from_reset & ~to_end, len(episodes) - (from_reset & to_end).sum(), limits
        )
    )
    ending = to_end & ~from_reset & spells["terminated"]
    is_outro = ending & _is_common(length, ending, episodes["terminated"].sum(), limits)
    by_design = is_intro | (is_outro & (length < rules.FROZEN_FLOOR_WITH_REPEATS))
    is_fault = (length >= surely) & ~by_design
    doubtful = is_long & ~is_fault & ~by_design
    if "key" in spells and doubtful.any():
        for spell in spells[doubtful].nlargest(MOST_CHECKED_BY_REWARD, "count").itertuples():
            is_fault[spell.Index] = _reward_moves(data, spell)

    passed = length[~to_end & ~is_fault].max() if (~to_end & ~is_fault).any() else 0
    passed_midway = length[passing & ~is_fault].max() if (passing & ~is_fault).any() else 0
    is_whole = from_reset & to_end & (length >= limits.frames) & (length > 1.5 * passed)
    is_whole &= spells["is_over"] | (len(episodes) > 1)
    until_reset = to_end & ~from_reset & spells["is_over"] & ~is_outro & (length >= limits.frames)
    until_reset &= length >= limits.factor_until_reset * passed_midway + 4
    is_fault = (is_fault & ~(from_reset & to_end & (length <= passed))) | is_whole | until_reset

    healthy_frames = max(1, episodes["count"].sum() - length[is_fault].sum())
    is_often_still = length[~is_fault].sum() / healthy_frames >= limits.often_still_share
    verdict = np.where(
        is_fault, WARNING if is_often_still else ERROR, np.where(is_long & ~by_design, INFO, "")
    )
    if "key" not in spells:
        # States repeat by nature in small worlds, and where a system has come to rest.
        settles = usual > 0 or changed - len(episodes) < rules.FROZEN_HISTORY
        verdict = np.where(is_fault, INFO if settles else WARNING, "")
    return spells.assign(verdict=verdict)


def _longest_usual(lengths: pd.Series, limits: Limits) -> int:
    """The top of the unbroken range of lengths that begins at the shortest."""
    usual = 0
    for length in np.unique(lengths).tolist():
        if length >= max(limits.frames, limits.factor * usual):
            break
        usual = length
    return usual


def _is_common(length: pd.Series, among: pd.Series, episodes: int, limits: Limits) -> Array:
    """Whether most episodes have such a spell of at least half this length."""
    others = np.sort(length[among].to_numpy())
    is_common: Array = len(others) - np.searchsorted(
        others, length / 2
    ) >= limits.usual_share * max(1, episodes)
    return is_common


def _reward_moves(data: RunData, spell: Any) -> bool:
    """A game that pauses pays nothing meanwhile, or always the same."""
    calls = data.rows("calls", spell.start, spell.end, data.stream(spell.stream).source)
    inside = (
        (calls["stream"] == spell.stream)
        & (calls["transitions"] > 0)
        & (calls["time"] / 1e9 > spell.start)
    )
    rewards = calls["reward"][inside][1:-1]
    return len(np.unique(rewards[np.isfinite(rewards)])) > 1


def _with_first_frame(spells: pd.DataFrame) -> pd.DataFrame:
    """The picture that is repeated is itself at fault if it came with the reset, or with a jump."""
    includes = spells["from_reset"]
    start = spells["start"].mask(includes, spells["episode_start"])
    first_step = (
        spells["first_step"].mask(includes, 0)
        if "key" not in spells
        else spells["first_step"].mask(includes & (spells["first_step"] == 1), 0)
    )
    if "key" in spells:
        jumped = ~includes & spells["follows_jump"]
        start, first_step = start.mask(jumped, spells["previous_time"]), first_step - jumped
    return spells.assign(start=start, first_step=first_step)
