"""Gathers a run's stalls: those that the monitor saw, and those that only the rows show."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from stepscope import rules
from stepscope.runinfo.positions import Position
from stepscope.runinfo.processes import Process
from stepscope.store.events import Event
from stepscope_app.data import digests
from stepscope_app.data.digests import timing
from stepscope_app.data.run_data import RunData, until_refresh
from stepscope_app.findings.detectors.timing import pauses

# Two processes that stall within this many seconds of each other stall together.
TOGETHER_SECONDS = 1.0
# The monitor and the rows give one moment, but for rounding.
SAME_MOMENT_SECONDS = 1e-3
_WAITS_FOR_COMMAND = re.compile(r"in _?(async_)?worker(_shared_memory)?\n\s*\w.*\.recv\(\)")


class StuckWorker(NamedTuple):
    process: Process
    state: str
    stack: str


@dataclass(eq=False)
class Stall:
    process: Process
    call: str  # "step", "reset", "render", "close", "phase:NAME" or "gap"
    start: float
    end: float | None  # None if it has not come back
    position: Position | None
    sort: str = pauses.ODD
    usual: float | None = None
    # These are known only if the monitor saw it.
    state: str = ""
    stack: str = ""
    stuck_workers: tuple[StuckWorker, ...] = ()
    waiter: Process | None = None

    @property
    def is_between_calls(self) -> bool:
        return self.call == "gap" or self.call.startswith("phase:")

    @property
    def is_ongoing(self) -> bool:
        return self.end is None and self.process.end.kind == "running"


@until_refresh
def is_stall(data: RunData) -> pd.Series:
    """For each of the run's pauses: whether it is one, by its length or by the monitor's word."""
    slow = pauses.pauses(data)
    between_calls = slow["timer"].isin(timing.GAPS) | (slow["timer"] > timing.LAST_BUILTIN_TIMER)
    learnt = pd.Series(map(rules.stall_limit, slow["usual"], between_calls), slow.index, float)
    found = slow["seconds"] >= (_set_limit(data) or learnt)
    for event in data.record.events("stall"):
        found |= _rows_of(data, event)
    return found


def find_stalls(data: RunData) -> list[Stall]:
    slow = pauses.pauses(data)
    events = [event for event in data.record.events("stall") if event["process"] is not None]
    is_unseen = is_stall(data) & (slow["sort"] == pauses.ODD)
    for event in events:
        is_unseen &= ~_rows_of(data, event)
    stalls = [
        *(_seen(data, event) for event in events),
        *(_of_row(data, row) for row in slow[is_unseen].itertuples()),
        *_unmonitored(data, events),
    ]
    return _without_waiters(stalls)


def _set_limit(data: RunData) -> float | None:
    """The program's own word goes before the environment's, which the monitor notes."""
    options = sorted(data.record.events("options"), key=lambda event: event["process"] is None)
    limits = (event.get("stall") for event in options)
    return next((limit for limit in limits if isinstance(limit, int | float)), None)


def _since(event: Event) -> float:
    return float(event["host"].unix_seconds(event["since"]))


def _rows_of(data: RunData, event: Event) -> pd.Series:
    """Which pauses hold the stall that the monitor saw. One inside a phase is in a gap too."""
    slow, since = pauses.pauses(data), _since(event)
    own = [source for source, (_, by) in data.writers().items() if by is event["process"]]
    timers = [event["call"], "gap"] if event["call"].startswith("phase:") else [event["call"]]
    return (
        slow["source"].isin(own)
        & slow["timer"].map(data.timer_name).isin(timers)
        & (slow["start"] <= since + SAME_MOMENT_SECONDS)
        & (slow["end"] >= since + 0.9 * event.get("limit", 0))
    )


def _seen(data: RunData, event: Event) -> Stall:
    rows = pauses.pauses(data)[_rows_of(data, event)]
    if len(rows):
        stall = _of_row(data, next(rows.nsmallest(1, "seconds").itertuples()))
    else:
        stall = _of_inner_watch(data, event) or _without_a_row(data, event)
    stuck = tuple(_stuck_workers(data, event))
    position = data.record.worker_position(stuck[0].process, event["time"]) if stuck else None
    return replace(
        stall,
        call=event["call"],
        position=position or stall.position,
        state=event["state"],
        stack=event["stack"],
        stuck_workers=stuck,
    )


def _of_row(data: RunData, row: Any) -> Stall:
    call = data.timer_name(row.timer)
    process = data.writers()[row.source][1]
    assert process is not None
    stream = data.record.streams.get(row.stream)
    position = Position(stream, call, True, row.episode, row.step, row.start) if stream else None
    usual = row.usual if row.waits > 2 else None
    return Stall(process, call, row.start, row.end, position, row.sort, usual)


def _of_inner_watch(data: RunData, event: Event) -> Stall | None:
    """Its rows are not among the pauses, since an outer watch counts the same calls."""
    since, call = _since(event), event["call"]
    inner = data.table(digests.SLOW_CALLS, hidden=True)
    is_then = (inner["start"] - since).abs() < SAME_MOMENT_SECONDS
    for row in inner[(inner["source"] == event.get("source")) & is_then].itertuples():
        position = Position(data.stream(row.stream), call, True, row.episode, row.step, since)
        sort = pauses.ODD if row.nth else pauses.WARM_UP
        return Stall(event["process"], call, since, since + row.seconds, position, sort)
    return None


def _without_a_row(data: RunData, event: Event) -> Stall:
    """One that has not come back, or that no call has followed."""
    process, since = event["process"], _since(event)
    position = data.record.position(process)
    later = process.all("exiting", "finished", "source", "source_closed", "mark")
    signs_of_life = [one["time"] for one in later] + ([position.since] if position else [])
    end = min((moment for moment in signs_of_life if moment > event["time"]), default=None)
    if process.end.kind != "clean" and end is not None and end >= (process.end.time or end + 1):
        end = None  # It was given up, as with Ctrl-C.
    if position is not None and position.call == "close" and process.end.kind == "interrupted":
        end = None
    stream = data.record.streams.get(event.get("source") or 0)
    if stream and isinstance(event.get("step"), int) and isinstance(event.get("episode"), int):
        position = Position(stream, event["call"], True, event["episode"], event["step"], since)
    elif position is not None and position.since > event["time"]:
        position = None
    return Stall(process, event["call"], since, end, position)


def _stuck_workers(data: RunData, event: Event) -> Iterator[StuckWorker]:
    workers = event.get("workers")
    for worker in workers if isinstance(workers, list) else ():
        if isinstance(worker, dict) and isinstance(worker.get("pid"), int):
            process = data.record.process_at(event["host"], worker["pid"], event["time"])
            stack = str(worker.get("stack") or "")
            if process is not None and not _WAITS_FOR_COMMAND.search(stack):
                yield StuckWorker(process, str(worker.get("state")), stack)


def _unmonitored(data: RunData, events: list[Event]) -> Iterator[Stall]:
    """A call that is long in flight shows in the rows too, so it is found without a monitor."""
    limit = _set_limit(data) or rules.PAUSE_FLOOR
    for process in {stream.process for stream in data.record.streams.values()}:
        beat = data.record.heartbeats.get(process.host.folder, {}).get("time", process.start)
        has_monitor = isinstance(beat, float) and time.time() - beat < rules.STALL_FLOOR
        # A shipped copy only arrives through a monitor, and its last call is not the latest.
        if has_monitor or process.host.is_shipped or process.end.kind != "running":
            continue
        at = data.record.position(process)
        if at is None or not at.in_flight or time.time() - at.since < limit:
            continue
        if all(abs(_since(event) - at.since) >= SAME_MOMENT_SECONDS for event in events):
            yield Stall(process, at.call, at.since, None, at)


def _without_waiters(stalls: list[Stall]) -> list[Stall]:
    """A trainer that waits for a stuck worker is part of that worker's stall."""
    waiting = set()
    for stall in stalls:
        for other in stalls:
            if _waits_for(other, stall):
                stall.waiter = other.process
                waiting.add(other)
    return [stall for stall in stalls if stall not in waiting]


def _waits_for(waiter: Stall, stuck: Stall) -> bool:
    if stuck.process.leads or waiter.process is stuck.process:
        return False
    is_above = waiter.process.pid == stuck.process.parent or waiter.process.leads
    has_begun = waiter.start - TOGETHER_SECONDS <= stuck.start
    return is_above and has_begun and (waiter.end is None or stuck.start <= waiter.end)
