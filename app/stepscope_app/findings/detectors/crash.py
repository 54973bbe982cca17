"""A process that died of a fatal signal, in native code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepscope_app.findings import failures
from stepscope_app.findings.model import Finding
from stepscope_app.runs.data import RunData

ADVICE = "The stack shows the Python call that was in native code. Its last lines may say why."
OPENMP_ADVICE = "Keep one OpenMP runtime: take the packages that bring them from one source."


@dataclass(frozen=True)
class Limits:
    pass


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    for group in failures.grouped(data, "crash"):
        first = group[0]
        lines = failures.last_lines(data, first.process, first.time)
        telling = [
            line
            for line in lines[-5:]
            if re.search(r"error|fatal|abort|assert", line, re.IGNORECASE)
        ]
        last_words = (
            f'Its last words were "{(telling[:1] or lines[-1:])[0][:200]}".' if lines else ""
        )
        openmp = failures.two_openmp_runtimes([first.process])
        where = failures.innermost_frame(first.end.stack)
        more = " ".join(filter(None, [f"It was {where}." if where else "", last_words, openmp]))
        advice = OPENMP_ADVICE if openmp and any("OMP" in line for line in lines) else ADVICE
        yield failures.finding(
            data, "crash", group, more, advice, libraries=failures.libraries(first.process)
        )
