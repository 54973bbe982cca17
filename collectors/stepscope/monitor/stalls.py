"""Notices a stall while it lasts, and records what the process is doing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from stepscope import rules, settings
from stepscope.monitor.activity import Activity
from stepscope.monitor.stacks import read_stack
from stepscope.monitor.tree import ProcessTree
from stepscope.store.events import EventLog
from stepscope.system import now

BUSY_PERCENT = 50
# If the monitor itself did not run for this long, the machine was frozen, and not the program.
FREEZE_NS = 3_000_000_000


class Wait(NamedTuple):
    activity: Activity
    since: int
    call: str  # "step", "reset", "render", "close", "phase:NAME" or "gap"
    source: int | None
    limit: float


class StallWatch:
    def __init__(self, events: EventLog, tree: ProcessTree) -> None:
        self._events = events
        self._tree = tree
        self._reported: set[tuple[int, int]] = set()
        self._last_check = self._awake_since = now()
        self._configured = settings.number(settings.STALL_SECONDS)

    def check(self, activities: list[Activity]) -> None:
        """`activities` are those of the live processes, read just now."""
        at = now()
        if at - self._last_check > FREEZE_NS:
            self._awake_since = at
            self._events.write("frozen", at=self._last_check, end=at)
        self._last_check = at
        fixed = next((one.options["stall"] for one in activities if one.options.get("stall")), None)
        recording = [
            one for one in activities if not (one.has_stopped_recording or one.has_finished)
        ]
        for wait in _waits(recording):
            limit = fixed or self._configured or wait.limit
            is_new = (wait.activity.pid, wait.since) not in self._reported
            if is_new and (at - max(wait.since, self._awake_since)) / 1e9 >= limit:
                self._reported.add((wait.activity.pid, wait.since))
                threading.Thread(
                    target=self._report, args=(wait, limit, recording), daemon=True
                ).start()

    def _report(self, wait: Wait, limit: float, others: list[Activity]) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            pid = wait.activity.pid
            state = self._state(pid)
            stack, method = read_stack(pid, wait.activity.folder, state == "stopped")
            self._events.write(
                "stall",
                pid=pid,
                since=wait.since,
                call=wait.call,
                source=wait.source,
                limit=limit,
                state=state,
                **wait.activity.next_position(wait.source, wait.call),
                stack=stack,
                method=method,
                workers=list(self._unwatched_workers(wait, others)),
            )

    def _unwatched_workers(self, wait: Wait, others: list[Activity]) -> Iterator[dict[str, object]]:
        """A vector env's workers that record no calls: only their stacks tell which is stuck."""
        by_pid = {other.pid: other for other in others}
        workers = wait.activity.sources.get(wait.source or 0, {}).get("workers", [])
        for index, pid in enumerate(workers):
            other = by_pid.get(pid)
            if pid in self._tree.followed and not (other and other.sources):
                state = self._state(pid)
                if state == "waiting" and _waits_for_its_parent(pid):
                    continue
                stack, _ = read_stack(pid, other.folder if other else None, state == "stopped")
                yield {"index": index, "pid": pid, "state": state, "stack": stack}

    def _state(self, pid: int) -> str:
        followed = self._tree.followed.get(pid)
        if followed is None:
            return "unknown"
        if followed.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "stopped"
        return "busy" if followed.cpu >= BUSY_PERCENT else "waiting"


def _waits(activities: list[Activity]) -> Iterator[Wait]:
    for activity in activities:
        for source, call in activity.in_flight.items():
            rhythm = activity.rhythms.get((source, call.call))
            is_first = not any(known == source for known, _ in activity.rhythms)
            # A vector env resets inside its steps, so a step may take as long as a reset.
            reset = activity.rhythms.get((source, "reset"))
            is_vector = activity.sources.get(source, {}).get("members") is not None
            limit = rhythm.limit(False) if rhythm else rules.stall_limit(None)
            if is_vector and reset is not None:
                limit = max(limit, min(reset.limit(False), rules.PAUSE_FLOOR))
            yield Wait(
                activity,
                call.start,
                call.call,
                source,
                rules.FIRST_CALL_LIMIT if is_first else limit,
            )
    is_quiet = not any(activity.in_flight for activity in activities)
    last_progress = max((activity.last_progress for activity in activities), default=0)
    for activity in activities:
        if activity.in_flight or activity.is_exiting:
            continue
        phase = activity.open_phase()
        if phase is not None:
            name, since = f"phase:{phase[0]}", max(phase[1], activity.last_progress)
            rhythm = activity.rhythms.get((0, name))
            # A phase that is new may be long by nature; one around other work is judged by that.
            if rhythm is not None and since == phase[1]:
                yield Wait(activity, since, name, None, rhythm.limit(True))
                continue
            last_progress = max(last_progress, phase[1])
        # A worker is idle whenever its trainer is busy, so a gap counts only if all are silent.
        if is_quiet and _answers_for_silence(activity, activities):
            limits = [
                one.rhythms[0, "gap"].limit(True) for one in activities if (0, "gap") in one.rhythms
            ]
            name = f"phase:{phase[0]}" if phase else "gap"
            if limits and any(one.has_open_env for one in activities):
                yield Wait(activity, last_progress, name, None, max(limits))


def _answers_for_silence(activity: Activity, activities: list[Activity]) -> bool:
    leaders = [one for one in activities if one.started and one.started["role"] == "leader"]
    workers = {pid for one in activities for pid in one.worker_pids}
    return activity in leaders if leaders else activity.has_open_env and activity.pid not in workers


def _waits_for_its_parent(pid: int) -> bool:
    """Whether a worker sleeps on a Unix socket, as an idle one does. Spares it the signal."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/wchan") as channel:
        return channel.read().startswith("unix_stream")
    return False
