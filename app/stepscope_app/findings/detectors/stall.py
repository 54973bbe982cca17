"""A call, phase or gap in which the run stood still: now, until its end, or for a while."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stepscope import rules, words
from stepscope.store.events import Event
from stepscope.store.processes import Process
from stepscope.store.record import Position
from stepscope_app.findings import failures, pauses, spans
from stepscope_app.findings.model import ERROR, INFO, WARNING, Finding
from stepscope_app.runs import places
from stepscope_app.runs import timing_digest as timing
from stepscope_app.runs.data import RunData, until_refresh

ADVICE = {
    "busy": "The process is computing. The stack shows the loop that it is in.",
    "waiting": "The process is waiting, for a lock, a pipe or a socket. The stack shows for which.",
    "stopped": "The process was stopped by a signal or a debugger. `kill -CONT` lets it go on.",
}
NO_STACK_ADVICE = "No stack was taken, because the monitor did not see it while it lasted."
_IN_A_DEBUGGER = re.compile(r'[/\\](bdb|pdb|pydevd\w*)\.py"')
_RUNS_A_CELL = re.compile(r"\brun_code\b|File \"<(stdin|console|python-input)")
_WAITS_FOR_COMMAND = re.compile(r"in _?(async_)?worker(_shared_memory)?\n\s*\w.*\.recv\(\)")
# Two processes that stall within this many seconds of each other stall together.
TOGETHER_SECONDS = 1.0


@dataclass(frozen=True)
class Limits:
    pass


@dataclass
class Stall:
    process: Process
    call: str
    start: float
    end: float | None  # None if it never came back
    position: Position | None
    sort: str = pauses.ODD
    usual: float | None = None
    event: Event | None = None
    waiter: Stall | None = None

    def fact(self, name: str) -> str:
        return str(self.event.get(name) or "") if self.event else ""


@until_refresh
def is_stall(data: RunData) -> pd.Series:
    """For each of the run's pauses: whether it is one, by its length or by the monitor's word."""
    slow = pauses.pauses(data)
    between_calls = slow["place"].isin(timing.GAPS) | (slow["place"] > timing.LAST_FIXED_PLACE)
    limits = list(map(rules.stall_limit, slow["usual"], between_calls))
    set_limit = next(
        (
            event["stall"]
            for event in data.record.events("options")
            if isinstance(event.get("stall"), int | float)
        ),
        None,
    )
    found = slow["seconds"] >= (set_limit or pd.Series(limits, slow.index, float))
    for event in data.record.events("stall"):
        found |= _matches(data, slow, event)
    return found


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    groups: dict[tuple[str, str], list[Stall]] = {}
    for stall in _with_waiters(_stalls(data)):
        severity = _severity(stall)
        if severity is not None:
            groups.setdefault((stall.call, severity), []).append(stall)
    for (_, severity), stalls in groups.items():
        yield _finding(data, stalls, severity)


def _since(event: Event) -> float:
    return float(event["since"] + event["host"].clock_offset) / 1e9


def _matches(data: RunData, slow: pd.DataFrame, event: Event) -> pd.Series:
    own = [source for source, (_, by) in data.writers().items() if by is event["process"]]
    is_same_place = slow["place"].map(data.place_name) == event["call"]
    covers = (slow["start"] <= _since(event) + 1e-3) & (
        slow["end"] >= _since(event) + 0.9 * event.get("limit", 0)
    )
    return slow["source"].isin(own) & is_same_place & covers


def _stalls(data: RunData) -> list[Stall]:
    slow = pauses.pauses(data)
    events = [event for event in data.record.events("stall") if event["process"] is not None]
    stalls, matched = [], pd.Series(False, slow.index)
    for event in events:
        rows = slow[_matches(data, slow, event)]
        matched[rows.index] = True
        stall = _of_row(data, next(rows.itertuples())) if len(rows) else _of_event(data, event)
        stall.event = event
        stalls.append(stall)
    unseen = slow[is_stall(data) & ~matched & (slow["sort"] == pauses.ODD)]
    return [
        *stalls,
        *(_of_row(data, row) for row in unseen.itertuples()),
        *_unmonitored(data, events),
    ]


def _of_row(data: RunData, row: Any) -> Stall:
    call = data.place_name(row.place)
    process = data.writers()[row.source][1]
    assert process is not None
    stream = data.record.streams.get(row.stream)
    position = stream and Position(stream, call, True, row.episode, row.step, row.start)
    return Stall(
        process, call, row.start, row.end, position, row.sort, row.usual if row.waits > 2 else None
    )


def _of_event(data: RunData, event: Event) -> Stall:
    """One that has not come back, or one of an inner watch, whose rows are not among the pauses."""
    process, since, call = event["process"], _since(event), event["call"]
    inner = data.part("calls", "slow", hidden=True)
    for row in inner[
        (inner["source"] == event.get("source")) & ((inner["start"] - since).abs() < 1e-3)
    ].itertuples():
        position = Position(data.stream(row.stream), call, True, row.episode, row.step, since)
        return Stall(
            process,
            call,
            since,
            since + row.seconds,
            position,
            pauses.ODD if row.nth else pauses.WARM_UP,
        )
    position = data.record.position(process)
    ends = [
        later["time"]
        for later in process.events
        if later["event"] in ("exiting", "finished", "source_closed", "mark")
        and later["time"] > event["time"]
    ]
    has_gone_on = position is not None and not position.in_flight and position.since > event["time"]
    was_given_up = process.end.kind not in ("clean", "running")
    end = (
        None
        if was_given_up
        else min([*ends, position.since] if has_gone_on and position else ends, default=None)
    )
    stream = data.record.streams.get(event.get("source") or 0)
    if stream and isinstance(event.get("step"), int) and isinstance(event.get("episode"), int):
        position = Position(stream, call, True, event["episode"], event["step"], since)
    return Stall(process, call, since, end, position)


def _unmonitored(data: RunData, events: list[Event]) -> Iterator[Stall]:
    """A call that is long in flight shows in the rows too, so it is found without a monitor."""
    for process in {stream.process for stream in data.record.streams.values()}:
        beat = data.record.heartbeats.get(process.host.folder, {}).get("time")
        has_monitor = isinstance(beat, float) and time.time() - beat < rules.STALL_FLOOR
        if process.end.kind == "running" and not has_monitor:
            position = data.record.position(process)
            if (
                position
                and position.in_flight
                and time.time() - position.since >= rules.PAUSE_FLOOR
                and not any(abs(_since(event) - position.since) < 1e-3 for event in events)
            ):
                yield Stall(process, position.call, position.since, None, position)


def _with_waiters(stalls: list[Stall]) -> list[Stall]:
    """A trainer that waits for a stuck worker is part of that worker's stall."""
    waiters = set()
    for stall in stalls:
        for other in stalls:
            overlaps = other.start - TOGETHER_SECONDS <= stall.start <= (other.end or np.inf)
            position = stall.position
            is_inner = position is not None and position.stream.shown_as is not None
            is_above = other.process.pid == stall.process.parent or other.process.leads
            if (
                other is not stall
                and overlaps
                and is_above
                and (is_inner or other.process is not stall.process)
                and not stall.process.leads
            ):
                stall.waiter = other
                waiters.add(id(other))
    return [stall for stall in stalls if id(stall) not in waiters]


def _severity(stall: Stall) -> str | None:
    stack, state = stall.fact("stack"), stall.fact("state")
    between_calls = stall.call == "gap" or stall.call.startswith("phase:")
    is_idle_prompt = (
        stall.process.is_interactive and between_calls and not _RUNS_A_CELL.search(stack)
    )
    if (
        _IN_A_DEBUGGER.search(stack)
        or is_idle_prompt
        or stall.sort in (pauses.REGULAR, pauses.EXPLAINED)
    ):
        return None
    if stall.sort == pauses.WARM_UP:
        return INFO
    # Work between calls may be long by nature: a large update, an evaluation.
    if (
        between_calls
        and state in ("busy", "")
        and stall.usual is None
        or (stall.call == "gap" and state == "busy")
    ):
        return (
            INFO
            if stall.end is not None or stall.process.end.kind in ("running", "clean")
            else WARNING
        )
    return ERROR if stall.end is None else WARNING


def _finding(data: RunData, stalls: list[Stall], severity: str) -> Finding:
    def seconds(stall: Stall) -> float:
        is_live = stall.process.end.kind == "running"
        return (
            stall.end or (time.time() if is_live else stall.process.end.time or data.span()[1])
        ) - stall.start

    worst = max(stalls, key=seconds)
    process, state, stack = worst.process, worst.fact("state"), worst.fact("stack")
    length = words.duration(seconds(worst))
    verb = (
        "stalled for"
        if worst.end is not None or process.end.kind != "running"
        else "has been stalled for"
    )
    summary = f"{spans.who(process, capital=True)} {verb} {length} {_where(worst)}"
    summary += f" (usually {words.duration(worst.usual)})" if worst.usual else ""
    summary += (
        ", and never came back." if worst.end is None and process.end.kind != "running" else "."
    )
    stuck = _stuck_workers(worst)
    if stuck:
        state, stack = str(stuck[0].get("state")), str(stuck[0].get("stack") or stack)
        names = [f"worker {worker.get('index')} (pid {worker.get('pid')})" for worker in stuck]
        summary += f" It {'waits' if 'has been' in verb else 'waited'} for {words.listing(names)}, which was {state}."
    elif state:
        summary += f" It was {', '.join(filter(None, [state, failures.innermost_frame(stack)]))}."
    if worst.waiter is not None:
        summary += f" {spans.who(worst.waiter.process, capital=True)} waited for it."
    if worst.sort == pauses.WARM_UP:
        summary += " It was among the first calls, which often load or compile."
    if len(stalls) > 1:
        summary += f" It is the longest of {len(stalls):,} such stalls."
    occurrences = [_occurrence(data, stall, stall.start + seconds(stall)) for stall in stalls]
    evidence = {
        "call": worst.call,
        "state": state or None,
        "stack": stack or None,
        "seconds": seconds(worst),
        "ongoing": worst.end is None and process.end.kind == "running",
        "phases": [
            name for name, since in data.record.open_phases(process) if since <= worst.start + 1e-3
        ],
        "last_lines": failures.last_lines(data, process, worst.start + seconds(worst)),
    }
    return Finding(
        "stall", severity, summary, ADVICE.get(state, NO_STACK_ADVICE), occurrences, evidence
    )


def _stuck_workers(stall: Stall) -> list[dict[str, Any]]:
    workers = stall.event.get("workers") if stall.event else None
    return [
        worker
        for worker in (workers if isinstance(workers, list) else ())
        if isinstance(worker, dict) and not _WAITS_FOR_COMMAND.search(str(worker.get("stack")))
    ]


def _occurrence(data: RunData, stall: Stall, end: float) -> dict[str, Any]:
    if stall.position is None:
        return spans.at_moment(data, stall.start, end, stall.process)
    span = spans.at_position(stall.process, stall.position, stall.start, end)
    for worker in _stuck_workers(stall)[:1]:
        member = data.record.streams.get(stall.position.stream.source + worker["index"])
        place = member and places.place_at(data, member, stall.start - 1e-5)
        if member is not None and place is not None:
            span |= {"pid": worker["pid"], "stream": member.name, "stream_id": member.id}
            span |= {
                "episode": place.episode,
                "first_step": place.step + 1,
                "last_step": place.step + 1,
            }
    return span


def _where(stall: Stall) -> str:
    position = stall.position
    place = (
        f"episode {position.episode}, step {position.step} of {position.stream.name}"
        if position
        else ""
    )
    if stall.call != "gap" and not stall.call.startswith("phase:"):
        return f"in {stall.call}()" + (f" at {place}" if place else "")
    inside = "between calls" if stall.call == "gap" else f"in the phase {stall.call[6:]}"
    return inside + (f", {'before' if position.in_flight else 'after'} {place}" if position else "")
