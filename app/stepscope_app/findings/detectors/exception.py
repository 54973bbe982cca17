"""An exception in the program, in a worker or in an env; or an exit code other than 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stepscope_app.findings import failures
from stepscope_app.findings.model import Finding
from stepscope_app.runs import time_split
from stepscope_app.runs.data import RunData


@dataclass(frozen=True)
class Limits:
    pass


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    for group in failures.grouped(data, "exception", "exit_code"):
        first = group[0]
        advice = (
            "The traceback is the process's own."
            if first.end.stack
            else "It left no traceback. Read its last lines."
        )
        split = time_split.time_split(data, first.process)
        yield failures.finding(
            data, "exception", group, failures.progress(data, first), advice, time_split=split
        )
