"""The one line that says how a run is doing."""

from __future__ import annotations

from stepscope import words
from stepscope.runinfo.trials import trials_of
from stepscope_app.data import imported, totals
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import Finding, is_fault


def headline(data: RunData, findings: list[Finding]) -> str:
    faults = list(filter(is_fault, findings))
    if faults:
        return faults[0].summary.partition(". ")[0].rstrip(".") + "."
    so_far = " so far" if data.record.status == "running" else ""
    notes = words.count(len(findings), "note")
    if not has_steps(data) and (trials := trials_of(data.record)):
        return f"No fault found{so_far} in this driver of {words.count(len(trials), 'trial')}."
    if not has_steps(data):
        return f"Nothing was recorded{so_far}" + (f" ({notes})." if findings else ".")
    return f"No fault found{so_far}" + (f", and {notes}." if findings else ".")


def has_steps(data: RunData) -> bool:
    """Returns whether a step was recorded. An imported log shows that by any count above 0."""
    return bool(data.step_count()) or (not data.has(Has.STEPS) and any(counts(data).values()))


def counts(data: RunData) -> dict[str, int | None]:
    """Returns the numbers of steps, episodes and iterations, each None if it is unknown."""
    if not data.has(Has.STEPS):
        return imported.counts(data)
    return {"steps": totals.steps(data), "episodes": totals.episodes(data), "iterations": None}


def evaluation_counts(data: RunData) -> dict[str, int] | None:
    """Returns the steps and episodes of evaluation, or None if there was none."""
    steps = totals.steps(data, evaluation=True)
    return {"steps": steps, "episodes": totals.episodes(data, evaluation=True)} if steps else None


def figures(data: RunData, counts_episodes: bool = True) -> list[str]:
    """Returns the run's size and pace in words. Counting episodes is too slow for a live update."""
    if not data.has(Has.STEPS):
        return imported.figures(data)
    start, end = data.time_range()
    duration = words.duration(end - start)
    if counts_episodes and not data.step_count():
        return [duration]
    steps, seconds = totals.steps(data), totals.stepping_seconds(data)
    episodes = [words.count(totals.episodes(data), "episode")] if counts_episodes else []
    rate = [f"{words.number(steps / seconds)} steps/s"] if steps and seconds > 0 else []
    apart = totals.steps(data, evaluation=True)
    evaluation = [f"plus {words.count(apart, 'step')} of evaluation"] if apart else []
    return [words.count(steps, "step"), *episodes, duration, *rate, *evaluation]
