"""Lines and exceptions that the catalogue explains, and other error lines that repeat."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepscope import words
from stepscope.errors import StepscopeError
from stepscope.runinfo import catalog
from stepscope.runinfo.imported import Imported
from stepscope.runinfo.processes import exception_line
from stepscope.store.console import first_mention
from stepscope.store.events import Event
from stepscope.store.layout import Json
from stepscope_app.data import event_tables
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import failures, locate, phrases
from stepscope_app.findings.common.kind import Controls, Kind
from stepscope_app.findings.common.model import INFO, WARNING, Finding
from stepscope_app.findings.detectors.failures import catalogue as known_errors
from stepscope_app.findings.detectors.failures.catalogue import Catalogue, KnownError

KIND = Kind(
    "known_error", "Known error", rank=130, reads_store=True,
    controls=Controls(first_onset_only=True, ignored=("console",)),
)  # fmt: skip
UNKNOWN_ADVICE = f"The catalogue does not know this line. To add it, see {known_errors.HELP}."
_LOGGED_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL)\b|\b[A-Z]\w+(Error|Exception): ")
# Not where the word names a figure, as in "td error: 0.3" or "0 failed".
_SAYS_ERROR = re.compile(
    r"(?<![\w/-])(?<!\d )([Ee]rror|[Ff]atal|[Ff]ailed)\b(?![\s:=|]*[-+]?\d*\.\d)"
)
MAX_OCCURRENCES = 200
MAX_UNKNOWN_LINES = 10
MAX_OTHER_RUNS = 8
# A shorter piece of a line could be found in any run.
MIN_SEARCH_CHARACTERS = 12


@dataclass(frozen=True)
class Limits:
    # How often a line that the catalogue does not know must come.
    repeats: int = 3
    # Seconds before the first line in which other events are named.
    preceding_seconds: float = 10.0


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    catalogue = known_errors.load_catalogue(data.record.path.parent)
    known: dict[KnownError, list[Event]] = {}
    unknown: dict[str, list[Event]] = {}
    for line in _printed(data, catalogue):
        if line["entry"] is not None:
            known.setdefault(line["entry"], []).append(line)
        else:
            unknown.setdefault(line["template"], []).append(line)
    for entry, exception in _raised(data, catalogue):
        known.setdefault(entry, []).append(exception)
    for entry, lines in known.items():
        if not (entry.is_echo and _has_its_cause(data, entry)):
            yield _finding(data, sorted(lines, key=lambda line: line["time"]), entry, limits)
    repeated = [lines for lines in unknown.values() if len(lines) >= limits.repeats]
    for lines in sorted(repeated, key=len, reverse=True)[:MAX_UNKNOWN_LINES]:
        yield _finding(data, lines, None, limits)


def _printed(data: RunData, catalogue: Catalogue) -> Iterator[Event]:
    """Yields error lines, each with its `entry` and `template`, but no recorded traceback's."""
    tracebacks = (event["traceback"] for event in data.record.events("exception"))
    recorded = {line.strip() for traceback in tracebacks for line in traceback.splitlines()}
    for line in data.record.console():
        # Kept on the line, so that a live run matches each only once.
        if line.get("catalogue") is not catalogue:
            text = line["text"]
            line.update(catalogue=catalogue, entry=catalogue.match(text), template=_template(text))
        if (line["entry"] or line["template"]) and line["text"].strip() not in recorded:
            yield line


def _template(text: str) -> str | None:
    """Returns what an error line's repeats share. None for others, and indented continuations."""
    is_error = _LOGGED_ERROR.search(text) or _SAYS_ERROR.search(text)
    return phrases.NUMBER.sub("#", text) if is_error and not text.startswith(" ") else None


def _raised(data: RunData, catalogue: Catalogue) -> Iterator[tuple[KnownError, Event]]:
    for failure in failures.causes(data):
        exception = failure.end.exception
        if exception is not None:
            lines = reversed(exception["traceback"].splitlines())
            entry = next(filter(None, map(catalogue.match, lines)), None)
            if entry is not None:
                text = exception_line(exception)
                yield entry, {**exception, "text": text, "position": failure.position}


def _has_its_cause(data: RunData, echo: KnownError) -> bool:
    return any(
        failure.end.exception is None
        or not echo.pattern.search(exception_line(failure.end.exception))
        for failure in failures.causes(data)
    )


def _finding(
    data: RunData, lines: list[Event], entry: KnownError | None, limits: Limits
) -> Finding:
    first = lines[0]
    chosen = np.unique(np.linspace(0, len(lines) - 1, MAX_OCCURRENCES).astype(int))
    occurrences = [_occurrence(data, lines[index]) for index in chosen]
    age = first["time"] - data.time_range()[0]
    times = f"{len(lines):,} times, first" if len(lines) > 1 else "once,"
    is_printed = first["event"] == "line"
    ages = _ages_in_other_runs(data, first["text"]) if is_printed else []
    quote = first["text"].strip()[:160]
    if not data.has(Has.STEPS):
        when, before = phrases.when(data, occurrences[0]), []
    else:
        place = f", {phrases.when(data, occurrences[0])}" if occurrences[0].get("stream") else ""
        when = f"{words.duration(age)} into the run{place}"
        before = _preceding(data, first["time"], limits) if is_printed else []
    summary = [
        f'"{quote}" appears {times} {when}.',
        f"It follows {words.listing(before)}." if before else "",
        _describe_other_runs(ages),
        entry.cause if entry else "",
        failures.two_openmp_runtimes(data.record.processes) if entry and entry.names_openmp else "",
    ]
    evidence = {
        "line": first["text"],
        "count": len(lines),
        "first": first["time"],
        "age": age,
        "ages_in_other_runs": ages,
        "preceded_by": before,
    }
    if entry is None:
        severity, advice = WARNING if _LOGGED_ERROR.search(first["text"]) else INFO, UNKNOWN_ADVICE
    else:
        severity, advice = entry.severity, entry.advice
        evidence |= {"id": entry.id, "grade": entry.grade, "source": entry.source}
    text, subject = " ".join(filter(None, summary)), entry.id if entry else first["template"]
    return KIND.finding(severity, text, advice, occurrences, evidence, subject)


def _occurrence(data: RunData, line: Event) -> dict[str, Any]:
    moment = line["time"]
    if line.get("position"):
        return locate.at_position(line["process"], line["position"], moment, moment)
    # A call that never returned has no row.
    for failure in failures.causes(data):
        at = failure.position
        if failure.is_fatal and at and at.in_flight and at.since <= moment < failure.time + 1:
            return locate.at_position(failure.process, at, moment, moment)
    return locate.at_moment(data, moment, moment, line.get("process"), line["host"])


def _preceding(data: RunData, moment: float, limits: Limits) -> list[str]:
    events = event_tables.events(data)
    is_opening = events["kind"] == "env_opened"
    is_start = is_opening & (events["time"] == events["time"][is_opening].min())
    is_recent = events["time"].between(moment - limits.preceding_seconds, moment)
    recent = events[is_recent & ~is_start & events["kind"].isin(phrases.EVENT_NOUNS)]
    latest = recent.drop_duplicates("kind", keep="last").iloc[::-1].itertuples()
    nouns = ((phrases.EVENT_NOUNS[row.kind].format(row.text), row.time) for row in latest)
    return [f"{noun} ({words.duration(moment - time)} before)" for noun, time in nouns]


def _ages_in_other_runs(data: RunData, text: str) -> list[float]:
    """Returns how many seconds into each of the latest like-named runs the line first came."""
    piece, ages = max(phrases.NUMBER.split(text), key=len).strip(), []
    if len(piece) < MIN_SEARCH_CHARACTERS:
        return []
    with contextlib.suppress(StepscopeError, OSError):
        peers = [
            (folder, start)
            for folder, manifest in catalog.list_runs(data.record.path.parent)
            if (start := _start_of_peer(data, manifest)) is not None
        ]
        for folder, created in peers[:MAX_OTHER_RUNS]:
            size = sum(path.stat().st_size for path in folder.glob("hosts/*/console/*"))
            if (moment := _first_mention(folder, piece, size)) is not None:
                ages.append(moment - created)
    return sorted(ages)


def _start_of_peer(data: RunData, manifest: Json) -> float | None:
    """Returns the start of a run of the same name, or of any timed import if both are imports."""
    theirs = Imported.of(manifest)  # named after its files, so its name tells nothing
    if manifest["id"] == data.record.id or (theirs and not theirs.is_timed):
        return None
    if manifest["name"] == data.record.name or (theirs and data.record.status == "imported"):
        return theirs.start if theirs else float(manifest["created"])
    return None


@functools.lru_cache(maxsize=512)
def _first_mention(run: Path, text: str, console_bytes: int) -> float | None:
    """Caches `first_mention`. `console_bytes` renews the answer when the console has grown."""
    return first_mention(run, text)


def _describe_other_runs(ages: list[float]) -> str:
    if not ages:
        return ""
    span = " to ".join(dict.fromkeys(map(words.duration, (ages[0], ages[-1]))))
    return f"{words.count(len(ages), 'other run')} met it too, {span} in."
