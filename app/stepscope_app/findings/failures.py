"""The part that the findings about deaths and exceptions share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stepscope import words
from stepscope.monitor.libraries import library_family
from stepscope.store.failures import Failure, find_failures
from stepscope.store.processes import Process
from stepscope_app.findings import spans
from stepscope_app.findings.model import ERROR, WARNING, Finding
from stepscope_app.runs import time_split
from stepscope_app.runs.data import RunData, until_refresh

LAST_LINES = 20
# The relay stamps a line a moment after it was written.
RELAY_DELAY_SECONDS = 0.1


@until_refresh
def _failures(data: RunData) -> list[Failure]:
    return find_failures(data.record)


def grouped(data: RunData, *end_kinds: str) -> Iterator[list[Failure]]:
    """The failures of these kinds, with the repeats of each together."""
    groups: dict[object, list[Failure]] = defaultdict(list)
    for failure in _failures(data):
        end = failure.end
        if end.kind in end_kinds:
            raised_at = [line for line in end.stack.splitlines() if "File " in line][-1:]
            what = (end.exception["type"], *raised_at) if end.exception else (end.signal, end.code)
            groups[end.kind, what].append(failure)
    return iter(groups.values())


def finding(
    data: RunData, kind: str, failures: list[Failure], more: str, advice: str, **evidence: Any
) -> Finding:
    first = failures[0]
    process = first.process
    phases = [name for name, _ in data.record.open_phases(process)] if first.is_fatal else []
    sentence = str(first) + (f", in the phase {phases[-1]}" if phases else "")
    summary = [f"{sentence[0].upper()}{sentence[1:]}.", more]
    echoes = [echo for failure in failures for echo in failure.echoes]
    if echoes:
        echo = echoes[0]
        summary.append(f"Then {echo.process.title} {echo.end}, which is only its echo.")
    if len(failures) > 1:
        others = len({failure.process for failure in failures})
        summary.append(
            f"It happened {len(failures):,} times, in {words.count(others, 'process', 'processes')}."
        )
    is_harmful = any(failure.is_fatal or failure.echoes for failure in failures)
    if not is_harmful:
        summary.append("The process went on.")
    occurrences = [
        spans.at_position(failure.process, failure.position, failure.time, failure.time)
        for failure in failures
    ]
    evidence |= {
        "end": first.end.kind,
        "signal": first.end.signal,
        "exit_code": first.end.code,
        "stack": first.end.stack or None,
        "call": first.position.call if first.position and first.position.in_flight else None,
        "phases": phases,
        "last_lines": last_lines(data, process, first.time),
        "echoes": [str(echo) for echo in echoes],
    }
    text = " ".join(filter(None, summary))
    return Finding(kind, ERROR if is_harmful else WARNING, text, advice, occurrences, evidence)


def last_lines(data: RunData, process: Process, moment: float) -> list[str]:
    lines = data.record.console()
    said = (
        line
        for line in lines
        if line["host"] == process.host and line["time"] <= moment + RELAY_DELAY_SECONDS
    )
    return [line["text"] for line in said][-LAST_LINES:]


def progress(data: RunData, failure: Failure) -> str:
    """How far the process and its peers had got, and where its time went."""
    counted = data.part("calls", "progress")
    by_source = counted[counted["time"] <= failure.time].groupby("source")["steps"].sum()
    steps: dict[Process, int] = defaultdict(int)
    for source, count in by_source.items():
        steps[data.stream(source).process] += count
    own = steps.pop(failure.process, 0)
    if not own:
        return ""
    text = f"It had run for {words.duration(failure.time - failure.process.start)} and {words.count(own, 'step')}"
    if steps:
        low, high = min(steps.values()), max(steps.values())
        reached = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        text += f"; the {words.count(len(steps), 'other')} had taken {reached}"
    split = time_split.time_split(data, failure.process)
    return f"{text}. Its time went {time_split.describe_split(split)}." if split else f"{text}."


def libraries(process: Process | None) -> dict[str, list[str]]:
    loaded = process.last("libraries") if process else None
    found: dict[str, list[str]] = defaultdict(list)
    for path in loaded["paths"] if loaded else ():
        found[library_family(str(path)) or "other"].append(str(path))
    return dict(found)


def two_openmp_runtimes(processes: list[Process]) -> str:
    """A sentence that names them, or nothing."""
    paths = max(
        (libraries(process).get("openmp", []) for process in processes), key=len, default=[]
    )
    if len(paths) < 2:
        return ""
    return f"{'Two' if len(paths) == 2 else len(paths)} OpenMP runtimes were loaded: {words.listing(paths)}."


def innermost_frame(stack: str) -> str:
    """As in "in step at env.py line 12"; nothing if the stack has no frame."""
    thread = stack[max(0, stack.find("Current thread")) :].partition("\n\n")[0]
    if "File " not in thread:
        thread = stack.partition("\n\n")[2].partition("\n\n")[0]
    frames = re.findall(r'File "(?:[^"]*[/\\])?([^"]+)", line (\d+),? in (\S+)', thread)
    if not frames:
        return ""
    file, line, function = frames[0 if "most recent call first" in thread else -1]
    return f"in {function} at {file} line {line}"
