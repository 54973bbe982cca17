"""Calls or phases that have become slower, and have stayed so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope import words
from stepscope_app.findings import spans
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs import timing_digest as timing
from stepscope_app.runs.data import RunData

ADVICE = (
    "Look for something that grows: a list that is searched, objects left in the scene, memory that"
    " is swapped, or another program on the machine."
)
BLOCKS = 10


@dataclass(frozen=True)
class Limits:
    # Times slower. A shared machine halves a program's speed for minutes by itself.
    note_factor: float = 2.0
    warning_factor: float = 3.0
    # The slow-down must have cost this much for a warning, and the share for a note too.
    harmful_seconds: float = 1.0
    harmful_share: float = 0.1
    # Seconds. Quicker calls slow down when the program between them empties the CPU's caches.
    shortest: float = 2e-4
    fewest_waits: int = 20


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    bins = pd.concat([data.part(table, "bins") for table in ("calls", "signals")])
    found: dict[str, list[tuple[int, float, float, float, float, float]]] = {}
    for (source, place), rows in bins[bins["place"] != timing.GC].groupby(["source", "place"]):
        if rows["count"].sum() >= limits.fewest_waits and len(rows) >= BLOCKS // 2:
            change = _change(rows, place in timing.GAPS, limits)
            if change is not None:
                found.setdefault(data.place_name(place), []).append((source, *change))
    for name, changes in found.items():
        _, start, _, early, late, lost = max(changes, key=lambda change: change[-1])
        is_harmful = late >= limits.warning_factor * early and lost >= limits.harmful_seconds
        subject = {"gap": "The gap between calls"}.get(
            name, f"The phase {name[6:]}" if ":" in name else f"{name}()"
        )
        occurrences = [
            spans.at_moment(
                data, begin, end, data.writers()[source][1], stream=data.record.streams.get(source)
            )
            for source, begin, end, *_ in changes
        ]
        summary = (
            f"{subject} has become {words.number(late / early)} times slower, from"
            f" {words.duration(early)} to {words.duration(late)}, beginning {words.duration(start - data.span()[0])} into the run."
            f" That has cost {words.duration(lost)}."
        )
        evidence = {"place": name, "early": early, "late": late, "lost_seconds": lost}
        yield Finding(
            "slowdown", WARNING if is_harmful else INFO, summary, ADVICE, occurrences, evidence
        )


def _change(
    bins: pd.DataFrame, is_gap: bool, limits: Limits
) -> tuple[float, float, float, float, float] | None:
    """Its start and end, the typical wait before and after, and the seconds lost."""
    count = bins["count"].to_numpy()
    block = (np.cumsum(count) - count) * min(BLOCKS, len(bins)) // count.sum()
    levels = bins["typical"].groupby(block).median().to_numpy()
    early, late = (
        float(levels[: len(levels) // 2][:3].max() if len(levels) < 4 else np.median(levels[:3])),
        float(levels[-2:].min()),
    )
    if late < max(limits.note_factor * early, limits.shortest):
        return None
    # Learning that begins after a warm-up makes the gap longer in one go; that is by design.
    if is_gap and (np.diff(levels) > 0.03 * (late - early)).mean() < 0.6:
        return None
    is_slow = (
        bins["typical"].rolling(3, center=True, min_periods=1).median().to_numpy() > 1.5 * early
    )
    first = int(np.flatnonzero(~is_slow).max(initial=-1)) + 1
    slow = bins.iloc[min(first, len(bins) - 1) :]
    lost = float(((slow["typical"] - early) * slow["count"]).sum())
    if lost < limits.harmful_share * (bins["end"].max() - bins["start"].min()):
        return None
    return slow["start"].min(), slow["end"].max(), early, float(levels[-1]), lost
