"""Console lines that the catalogue explains, and other error lines that repeat."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope.store.events import Event
from stepscope_app.findings import failures, spans
from stepscope_app.findings.catalogue import KnownError, load_catalogue
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs import event_tables
from stepscope_app.runs.data import RunData

UNKNOWN_ADVICE = "The catalogue does not know this line. You can add it: see docs/findings.md."
_LOGGED_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL)\b|\b[A-Z]\w+(Error|Exception): ")
_SAYS_ERROR = re.compile(r"(?<![\w/-])([Ee]rror|[Ff]atal|[Ff]ailed)\b(?![\s:=|]*[-+]?\d*\.\d)")
_VARIES = re.compile(r"0x[0-9a-fA-F]+|\d+(\.\d+)?")
MOST_OCCURRENCES = 200
MOST_UNKNOWN = 10


@dataclass(frozen=True)
class Limits:
    # How often a line that the catalogue does not know must come.
    repeats: int = 3
    # Seconds before the first line in which other events are named.
    preceding_seconds: float = 10.0


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    catalogue = load_catalogue(data.record.path.parent)
    known: dict[KnownError, list[Event]] = {}
    unknown: dict[str, list[Event]] = {}
    for line in _lines(data):
        # Kept on the line, so that a live run matches each only once.
        if line.get("catalogue") is not catalogue:
            line.update(catalogue=catalogue, entry=catalogue.match(line["text"]))
            is_error = _LOGGED_ERROR.search(line["text"]) or _SAYS_ERROR.search(line["text"])
            line["template"] = (
                is_error and not line["text"].startswith(" ") and _VARIES.sub("#", line["text"])
            )
        if line["entry"] is not None:
            known.setdefault(line["entry"], []).append(line)
        elif line["template"] and line["event"] == "line":
            unknown.setdefault(line["template"], []).append(line)
    raised = {event["type"] for event in data.record.events("exception")}
    for entry, lines in known.items():
        if not (entry.is_echo and raised):
            printed = [line for line in lines if line["event"] == "line"]
            yield _finding(data, printed or lines, entry, limits)
    repeated = [
        lines
        for lines in unknown.values()
        if len(lines) >= limits.repeats and lines[0]["text"].partition(":")[0] not in raised
    ]
    for lines in sorted(repeated, key=len, reverse=True)[:MOST_UNKNOWN]:
        yield _finding(data, lines, None, limits)


def _lines(data: RunData) -> Iterator[Event]:
    """Exceptions too, since the console may not have been captured."""
    yield from data.record.console()
    for event in data.record.events("exception"):
        event["text"] = f"{event['type']}: {event['message']}"
        yield event


def _finding(
    data: RunData, lines: list[Event], entry: KnownError | None, limits: Limits
) -> Finding:
    first = lines[0]
    chosen = [
        lines[index]
        for index in np.unique(np.linspace(0, len(lines) - 1, MOST_OCCURRENCES).astype(int))
    ]
    occurrences = [
        spans.at_moment(data, line["time"], line["time"], line.get("process"), line["host"])
        for line in chosen
    ]
    age = first["time"] - data.span()[0]
    times = f"{len(lines):,} times, first" if len(lines) > 1 else "once,"
    place = f", {spans.when(data, occurrences[0])}" if occurrences[0].get("stream") else ""
    summary = f'"{first["text"].strip()[:160]}" appears {times} {words.duration(age)} into the run{place}.'
    before = _preceding(data, first["time"], limits)
    summary += f" It follows {words.listing(before)}." if before else ""
    evidence = {
        "line": first["text"],
        "count": len(lines),
        "first": first["time"],
        "age": age,
        "preceded_by": before,
    }
    if entry is None:
        severity = WARNING if _LOGGED_ERROR.search(first["text"]) else INFO
        return Finding("known_error", severity, summary, UNKNOWN_ADVICE, occurrences, evidence)
    summary += f" {entry.cause}"
    if entry.names_openmp:
        summary = f"{summary} {failures.two_openmp_runtimes(data.record.processes)}".strip()
    evidence |= {"id": entry.id, "grade": entry.grade, "source": entry.source}
    return Finding("known_error", entry.severity, summary, entry.advice, occurrences, evidence)


def _preceding(data: RunData, moment: float, limits: Limits) -> list[str]:
    events = event_tables.events(data)
    recent = events[events["time"].between(moment - limits.preceding_seconds, moment)]
    recent = recent[
        (recent["kind"] != "env_opened")
        | (recent["time"] > events["time"][events["kind"] == "env_opened"].min())
    ]
    nouns = {
        "fork": "a fork",
        "env_opened": "the opening of {}",
        "env_closed": "the closing of {}",
        "mark": "the mark {}",
    }
    latest = recent[recent["kind"].isin(nouns)].drop_duplicates("kind", keep="last")
    return [
        f"{nouns[row.kind].format(row.text)} ({words.duration(moment - row.time)} before)"
        for row in latest.iloc[::-1].itertuples()
    ]
