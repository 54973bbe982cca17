"""The few lines that `stepscope run` ends with. They need only the collectors."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from stepscope import words
from stepscope.store import layout
from stepscope.store.failures import find_failures
from stepscope.store.overview import overview
from stepscope.store.record import RunRecord

STACK_LINES = 8
LAST_LINES = 4


def print_verdict(run: Path) -> None:
    print(words.printable("\n".join(verdict(run))), file=sys.stderr)


def verdict(run: Path) -> list[str]:
    record = RunRecord(run, wait_for_verdict=False)
    summary = overview(run, record.manifest)
    figures = [] if not summary.steps else [words.count(summary.steps, "step")]
    figures += [] if summary.end is None else [words.duration(summary.end - summary.start)]
    status = {"running": "left workers running"}.get(record.status, record.status)
    lines = [f"stepscope: {record.name} {status}" + (f" ({', '.join(figures)})" if figures else "")]
    failures = find_failures(record)
    failure = next((one for one in failures if one.is_fatal or one.echoes), None)
    if failure is not None:
        sentence = str(failure)
        lines.append(f"  {sentence[0].upper()}{sentence[1:]}.")
        lines += [
            f"  Then {echo.process.title} {echo.end}, which is its echo."
            for echo in failure.echoes[:1]
        ]
        stack = innermost_frames(failure.end.stack)
        lines += [f"    {line}" for line in stack]
        said = [line["text"] for line in record.console() if line["time"] <= failure.time + 0.05]
        if said and failure.end.exception is None:
            lines += ["  Last lines:", *(f"    {text[:200]}" for text in said[-LAST_LINES:])]
    elif record.events("stall"):
        lines.append(f"  It stalled {words.count(len(record.events('stall')), 'time')}.")
    if not record.streams:
        lines.append(
            "  No env was found, so there are resources and console lines but no steps. To record"
            " steps, add: env = stepscope.watch(env)"
        )
    is_default = run.parent == layout.store_path()
    store = "" if is_default else f" --store {shlex.quote(str(run.parent))}"
    return [*lines, f"  Findings: stepscope diagnose {run.name}{store}"]


def innermost_frames(stack: str) -> list[str]:
    if "most recent call first" not in stack:
        first_thread = stack.partition("\nThread ")[0] if stack.startswith("Thread") else stack
        return first_thread.strip().splitlines()[-STACK_LINES:]
    thread = stack[max(0, stack.find("Current thread")) :].partition("\n\n")[0]
    return thread.splitlines()[:STACK_LINES]
