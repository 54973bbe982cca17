"""The one line that says how a run is doing."""

from __future__ import annotations

from stepscope import words
from stepscope_app.data import imported
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import INFO, Finding


def headline(data: RunData, findings: list[Finding]) -> str:
    faults = [finding for finding in findings if finding.severity != INFO]
    if faults:
        return faults[0].summary.partition(". ")[0].rstrip(".") + "."
    so_far = " so far" if data.record.status == "running" else ""
    notes = f", and {words.count(len(findings), 'note')}" if findings else ""
    return f"No fault found{so_far}{notes}."


def counts(data: RunData) -> dict[str, int | None]:
    """None where an imported run's files do not give it."""
    if (source := data.record.imported) is not None:
        return {"steps": source.steps, "episodes": source.episodes, "iterations": source.iterations}
    return {"steps": data.step_count(), "episodes": len(data.episodes()), "iterations": None}


def figures(data: RunData) -> list[str]:
    if data.record.imported is not None:
        return imported.figures(data.record.imported)
    start, end = data.time_range()
    counts = [words.count(data.step_count(), "step"), words.count(len(data.episodes()), "episode")]
    rate = [f"{words.number(data.step_count() / (end - start))} steps/s"] if end > start else []
    return (
        [*counts, words.duration(end - start), *rate]
        if data.step_count()
        else [words.duration(end - start)]
    )
