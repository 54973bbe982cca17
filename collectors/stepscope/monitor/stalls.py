"""Notices a stall while it lasts, and records what the process is doing."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from stepscope import rules, settings
from stepscope.monitor.activity import Activity, worker_pids
from stepscope.monitor.samplers.stacks import read_stack
from stepscope.monitor.tree import ProcessTree
from stepscope.runinfo.positions import episode_and_step
from stepscope.store.events import EventLog
from stepscope.system import now

BUSY_PERCENT = 50
STATE_SAMPLES = 5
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
        self._limit_from_environment = settings.number(settings.STALL_SECONDS)
        if self._limit_from_environment:
            events.write("options", stall=self._limit_from_environment)

    def check(self, activities: list[Activity]) -> None:
        """`activities` are those of the live processes, read just now."""
        at = now()
        if at - self._last_check > FREEZE_NS:
            self._awake_since = at
            self._events.write("frozen", at=self._last_check, end=at)
        self._last_check = at
        configured = rules.configured_stall_limit(one.options for one in activities)
        recording = [
            one for one in activities if not (one.has_stopped_recording or one.has_finished)
        ]
        for wait in _waits(recording):
            limit = configured or self._limit_from_environment or wait.limit
            is_new = (wait.activity.pid, wait.since) not in self._reported
            if is_new and (at - max(wait.since, self._awake_since)) / 1e9 >= limit:
                self._reported.add((wait.activity.pid, wait.since))
                threading.Thread(
                    target=self._report, args=(wait, limit, recording), daemon=True
                ).start()

    def _report(self, wait: Wait, limit: float, others: list[Activity]) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            pid = wait.activity.pid
            episode, step = episode_and_step(wait.call, wait.activity.positions.get(wait.source))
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
                episode=episode,
                step=step,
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
            is_unwatched = pid in self._tree.followed and not (other and other.sources)
            if is_unwatched and not _waits_for_its_parent(pid):
                state = self._state(pid)
                stack, _ = read_stack(pid, other.folder if other else None, state == "stopped")
                yield {"index": index, "pid": pid, "state": state, "stack": stack}

    def _state(self, pid: int) -> str:
        followed = self._tree.followed.get(pid)
        if followed is None:
            return "unknown"
        statuses = []
        for _ in range(STATE_SAMPLES):
            statuses.append(followed.process.status())
            time.sleep(0.005)
        if statuses[-1] in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "stopped"
        # On a crowded host a busy process gets little CPU. Only Linux tells that it wants more.
        wants_cpu = psutil.LINUX and statuses.count(psutil.STATUS_RUNNING) > STATE_SAMPLES / 2
        return "busy" if wants_cpu or followed.cpu >= BUSY_PERCENT else "waiting"


def _waits(activities: list[Activity]) -> Iterator[Wait]:
    is_quiet = not any(activity.in_flight for activity in activities)
    for activity in activities:
        for source, call in activity.in_flight.items():
            limit = _limit_of_call(activity, source, call.call)
            yield Wait(activity, call.start, call.call, source, limit)
        if not (activity.in_flight or activity.is_exiting):
            # A worker is idle whenever its trainer is busy, so silence counts only if all share it.
            may_be_silent = is_quiet and _answers_for_silence(activity, activities)
            wait = _known_phase(activity) or (may_be_silent and _silence(activity, activities))
            if wait:
                yield wait


def _limit_of_call(activity: Activity, source: int, call: str) -> float:
    if not any(known == source for known, _ in activity.rhythms):
        return rules.FIRST_CALL_LIMIT
    rhythm, reset = activity.rhythms.get((source, call)), activity.rhythms.get((source, "reset"))
    limit = rhythm.limit(between_calls=False) if rhythm else rules.stall_limit(None)
    # A vector env resets inside its steps, so a step may take as long as a reset.
    if reset is not None and activity.sources.get(source, {}).get("members") is not None:
        return max(limit, min(reset.limit(between_calls=False), rules.PAUSE_FLOOR))
    return limit


def _known_phase(activity: Activity) -> Wait | None:
    """A phase that has a rhythm of its own, and in which nothing has happened yet."""
    phase = activity.open_phase()
    if phase is None or phase[1] < activity.last_progress:
        return None
    name = f"phase:{phase[0]}"
    rhythm = activity.rhythms.get((0, name))
    return Wait(activity, phase[1], name, None, rhythm.limit(True)) if rhythm else None


def _silence(activity: Activity, activities: list[Activity]) -> Wait | None:
    phase = activity.open_phase()
    with_envs = [one for one in activities if one.has_open_env]
    if phase is None and not with_envs:
        return None
    since = max(phase[1] if phase else 0, *(one.last_progress for one in activities))
    gaps = [one.rhythms[0, "gap"] for one in with_envs if (0, "gap") in one.rhythms]
    # With no rhythm to go by, only a threshold that the user has set makes it a stall.
    limit = max((gap.limit(between_calls=True) for gap in gaps), default=math.inf)
    return Wait(activity, since, f"phase:{phase[0]}" if phase else "gap", None, limit)


def _answers_for_silence(activity: Activity, activities: list[Activity]) -> bool:
    leaders = [one for one in activities if one.started and one.started["role"] == "leader"]
    workers = worker_pids(activities)
    return activity in leaders if leaders else activity.has_open_env and activity.pid not in workers


def _waits_for_its_parent(pid: int) -> bool:
    """Whether a worker sleeps on a Unix socket, as an idle one does. Spares it the signal."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/wchan") as channel:
        return channel.read().startswith("unix_stream")
    return False
