"""An observation or rendered frame whose shape or structure differs from the stream's first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope import words
from stepscope_app.findings import spans
from stepscope_app.findings.model import ERROR, INFO, Finding
from stepscope_app.runs import calls_digest
from stepscope_app.runs.data import RunData

ADVICE = "Simulators return an empty or odd frame when a request fails. Check it where it enters the env."
NOTE_ADVICE = "This is harmless if the observations are meant to vary in size."


@dataclass(frozen=True)
class Limits:
    # More shapes than this, and the observation is of variable size by design.
    most_shapes: int = 3
    # So it is if it changes back and forth this often in an episode, on average.
    changes_an_episode: float = 3.0


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    spells = data.call_spells()
    notes = [note for note in data.record.events("observation") if note["problem"] == "reshaped"]
    for is_render, rows in spells[spells["problem"] == calls_digest.RESHAPED].groupby("is_render"):
        own = [note for note in notes if note["key"].startswith("render") == is_render]
        changes = list(dict.fromkeys(note["detail"] for note in own))
        key = own[0]["key"] if own else None
        episodes = data.episodes()["stream"].isin(rows["stream"].unique()).sum()
        is_by_design = (
            len(changes) > limits.most_shapes
            or len(rows) >= max(20, limits.changes_an_episode * episodes)
            or (
                bool(changes)
                and all(change.endswith("entries") and "from (" not in change for change in changes)
                and len(rows) >= 0.5 * episodes > 1
            )
        )
        subject = {
            "observation": "The observation",
            "render": "The rendered frame",
            None: "The observation",
        }.get(key, key)
        how = (
            f" {changes[0]}"
            + (f" and {words.count(len(changes) - 1, 'other')}" if len(changes) > 1 else "")
            if changes
            else ""
        )
        summary = f"{subject} changes its shape{how}, {spans.episode_share(data, rows)}."
        yield Finding(
            "shape_change",
            INFO if is_by_design else ERROR,
            summary,
            NOTE_ADVICE if is_by_design else ADVICE,
            spans.of_streams(data, rows, key),
            {"changes": changes},
        )
