"""A reset that returns the last observation of the episode before."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from stepscope_app.findings import spans
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs.data import RunData

ADVICE = (
    "The sensors are read before the simulator has drawn the new state. Render or step the"
    " simulator once inside reset(), after the state is set."
)


@dataclass(frozen=True)
class Limits:
    # Share of steps. Where fewer repeat their observation, one repeat at a reset is no accident.
    rarely_repeats: float = 0.02
    # Share of resets. Elsewhere it takes this many, since a reset after a lost life may be soft.
    nearly_all: float = 0.9


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    images = data.frame_episodes()
    states = data.episodes()[~data.episodes()["stream"].isin(images["stream"].unique())]
    for episodes in (images[images["first_step"] == 0], states.assign(count=states["length"] + 1)):
        if not episodes["is_stale"].any():
            continue
        judged = pd.concat(
            _judge(data, rows, limits) for _, _, rows in spans.by_group(data, episodes)
        )
        rows = judged[judged["is_sure"]] if judged["is_sure"].any() else judged
        if len(rows) and ("key" in rows or rows["is_sure"].any()):
            rows = rows.assign(first_step=0, last_step=0, end=rows["start"])
            what = "frame" if "key" in rows else "observation"
            summary = f"reset() returns the last {what} of the episode before, {spans.episode_share(data, rows)}."
            severity = WARNING if rows["is_sure"].any() else INFO
            yield Finding("stale_reset", severity, summary, ADVICE, spans.of_streams(data, rows))


def _judge(data: RunData, episodes: pd.DataFrame, limits: Limits) -> pd.DataFrame:
    moves = episodes["count"] - 1 > episodes["repeats"]
    could_be = moves.shift(fill_value=False) & (episodes["episode"].diff() == 1)
    # What other resets return too is a start state that the episode before happened to end in.
    is_start_state = episodes["first_hash"].isin(
        episodes["first_hash"][~episodes["is_stale"]].iloc[1:]
    )
    is_stale = (
        episodes["is_stale"] & could_be & ~is_start_state & (moves | (episodes["count"] == 1))
    )
    repeat_share = episodes["repeats"].sum() / episodes["count"].sum()
    fresh = episodes["first_hash"][~episodes["is_stale"]]
    is_small_world = "key" not in episodes and (
        1 < fresh.nunique() < len(fresh) or is_stale.sum() < 2
    )
    is_sure = (
        repeat_share < limits.rarely_repeats and not is_small_world
    ) or is_stale.sum() >= max(3, limits.nearly_all * could_be.sum())
    return episodes[is_stale].assign(is_sure=is_sure)
