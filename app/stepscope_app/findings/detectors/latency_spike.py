"""A step, reset, render, phase or gap that takes far longer than usual, and not on a beat."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stepscope import words
from stepscope_app.findings import pauses, spans
from stepscope_app.findings.detectors import stall
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs.data import RunData

ADVICE = "Zoom in on one in the dashboard to see what else happened just then."
GAP_ADVICE = (
    "This is time in your own code. `with stepscope.phase(...)` around its parts tells which one."
)
MOST_OCCURRENCES = 1000


@dataclass(frozen=True)
class Limits:
    # Times the median wait at that place.
    factor: float = 10.0
    # Seconds above the median. A busy machine delays any call by less.
    seconds: float = 0.02
    # A wait that is long in itself is a spike at this lower factor.
    long_seconds: float = 0.25
    long_factor: float = 4.0
    # Spikes are a warning when those of at least `harmful_each` seconds have cost this much.
    harmful_each: float = 0.1
    harmful_seconds: float = 1.0
    harmful_share: float = 0.05
    # Waits at one place, before any is called unusual.
    fewest_waits: int = 5


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    slow = pauses.pauses(data)
    excess, ratio = slow["seconds"] - slow["usual"], slow["seconds"] / slow["usual"]
    stands_out = ((ratio >= limits.factor) & (excess >= limits.seconds)) | (
        (ratio >= limits.long_factor) & (excess >= limits.long_seconds)
    )
    is_spike = stands_out & (slow["sort"] == pauses.ODD) & (slow["waits"] >= limits.fewest_waits)
    spikes = slow.assign(excess=excess)[is_spike & ~stall.is_stall(data)]
    for name, rows in spikes.groupby(spikes["place"].map(data.place_name)):
        lost = (
            rows["excess"][rows["excess"] >= limits.harmful_each]
            .groupby(rows["source"])
            .sum()
            .max()
        )
        elapsed = np.ptp(data.span())
        is_harmful = lost >= max(limits.harmful_seconds, limits.harmful_share * elapsed)
        if name == "gap":
            # The program may well mean to evaluate or save now and then.
            is_harmful = is_harmful and (rows["excess"] >= limits.harmful_each).sum() >= 3
        worst = rows.nlargest(MOST_OCCURRENCES, "seconds")
        occurrences = _occurrences(data, worst, str(name))
        summary = _summary(data, str(name), rows, occurrences.iloc[0].to_dict(), elapsed)
        evidence = {
            "place": name,
            "usual": rows["usual"].median(),
            "longest": rows["seconds"].max(),
        }
        evidence |= {"count": len(rows), "lost_seconds": rows["excess"].sum()}
        advice = GAP_ADVICE if name == "gap" else ADVICE
        yield Finding(
            "latency_spike", WARNING if is_harmful else INFO, summary, advice, occurrences, evidence
        )


def _occurrences(data: RunData, rows: pd.DataFrame, name: str) -> pd.DataFrame:
    if not name.startswith("phase:"):
        return spans.of_streams(data, rows.assign(first_step=rows["step"], last_step=rows["step"]))
    return pd.DataFrame(
        [
            spans.at_moment(data, row.start, row.end, data.writers()[row.source][1], key=name)
            for row in rows.head(100).itertuples()
        ],
        dtype=object,
    )


def _summary(
    data: RunData, name: str, rows: pd.DataFrame, worst: dict[Any, Any], elapsed: float
) -> str:
    noun = {"gap": "gap between calls"}.get(name, f"{name[6:]} phase" if ":" in name else name)
    plural = noun.replace("gap ", "gaps ") if name == "gap" else f"{noun}s"
    longest, usual = words.duration(rows["seconds"].max()), words.duration(rows["usual"].median())
    if len(rows) == 1:
        return f"One {noun} took {longest} (usually {usual}), {spans.when(data, worst)}."
    lost = rows["excess"].groupby(rows["source"]).sum().max()
    return (
        f"{len(rows):,} {plural} took about {words.duration(rows['seconds'].median())} (usually"
        f" {usual}), the longest {longest} {spans.when(data, worst)}. They cost"
        f" {words.duration(lost)}, {words.percent(min(1, lost / elapsed))} of the run."
    )
