"""A process that died of a fatal signal, in native code."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stepscope.runinfo.stack_text import innermost_frame
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import failures
from stepscope_app.findings.common.kind import Controls, Kind
from stepscope_app.findings.common.model import Finding

KIND = Kind("crash", "Crash", rank=10, halts=True, controls=Controls(ignored=("console",)))
ADVICE = "The fault is in native code. The stack shows the Python call that led there."
NO_STACK_ADVICE = (
    "It left no Python stack. If it is a Python worker, watch the env inside it, or use"
    " `stepscope run`."
)
OPENMP_ADVICE = "Keep one OpenMP runtime: take the packages that bring them from one source."
TELLING_LINES = 5
# What was printed longer than this before a crash has nothing to do with it.
LAST_WORDS_SECONDS = 3.0
_TELLS_OF_ERROR = re.compile(r"error|fatal|abort|assert", re.IGNORECASE)


def detect(data: RunData, limits: None) -> Iterator[Finding]:
    for group in failures.grouped(data, "crash"):
        first = group[0]
        since = first.time - LAST_WORDS_SECONDS
        lines = data.record.last_lines(first.process.host, first.time, TELLING_LINES, since)
        where = innermost_frame(first.end.stack)
        openmp = failures.two_openmp_runtimes([first.process])
        more = " ".join(filter(None, [where and f"It was {where}.", _last_words(lines), openmp]))
        if openmp and any("OMP" in line for line in lines):
            advice = OPENMP_ADVICE
        else:
            advice = ADVICE if first.end.stack else NO_STACK_ADVICE
        libraries = failures.libraries(first.process)
        yield failures.finding(data, KIND, group, more, advice, libraries=libraries)


def _last_words(lines: list[str]) -> str:
    """Native code often follows its error with hints, so the error is preferred."""
    lines = [line for line in lines if any(map(str.isalpha, line)) and not line.startswith("|")]
    telling = [line for line in lines if _TELLS_OF_ERROR.search(line)]
    return (
        f'Its last words were "{(telling or lines[-1:])[0][:200].strip().rstrip(".")}".'
        if lines
        else ""
    )
