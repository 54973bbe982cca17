"""The one line that says how a run is doing."""

from __future__ import annotations

from stepscope import words
from stepscope_app.data import imported
from stepscope_app.data.contents import Has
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
    """Returns the numbers of steps, episodes and iterations, each None if it is unknown."""
    if not data.has(Has.STEPS):
        return imported.counts(data)
    return {"steps": data.step_count(), "episodes": len(data.episodes()), "iterations": None}


def figures(data: RunData, counts_episodes: bool = True) -> list[str]:
    """Returns the run's size and pace in words. Counting episodes is too slow for a live update."""
    if not data.has(Has.STEPS):
        return imported.figures(data)
    start, end = data.time_range()
    steps, duration = data.step_count(), words.duration(end - start)
    if counts_episodes and not steps:
        return [duration]
    episodes = [words.count(len(data.episodes()), "episode")] if counts_episodes else []
    rate = [f"{words.number(steps / (end - start))} steps/s"] if steps and end > start else []
    return [words.count(steps, "step"), *episodes, duration, *rate]
