"""An env that writes each observation into the array that it returned before."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope import words
from stepscope_app.data.digests import calls_digest
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import locate
from stepscope_app.findings.common.model import INFO, Finding

ADVICE = "Some envs do this on purpose. Copy each observation before you store or stack it."


@dataclass(frozen=True)
class Limits:
    """Every reuse counts."""


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    spans = data.call_spans()
    rows = spans[(spans["problem"] == calls_digest.ALIASED) & ~spans["is_render"]].drop_duplicates(
        "stream"
    )
    if len(rows):
        notes = data.record.events("observation")
        keys = list(dict.fromkeys(note["key"] for note in notes if note["problem"] == "aliased"))
        names = [data.stream(stream).name for stream in rows["stream"].tolist()]
        part = "" if keys in ([], ["observation"]) else f" for {words.listing(keys)}"
        summary = (
            f"One buffer is returned again and again{part} in {words.listing(names)}: each step"
            " overwrites the observation before it."
        )
        yield Finding(
            "aliased_observation",
            INFO,
            summary,
            ADVICE,
            locate.of_streams(data, rows, next(iter(keys), None)),
        )
