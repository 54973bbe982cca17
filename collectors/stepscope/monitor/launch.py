"""Starts a host's monitor, and starts another when that one has ended."""

from __future__ import annotations

import contextlib
import os
import time

from stepscope.errors import warn_once
from stepscope.monitor.samplers.exits import open_pidfd
from stepscope.monitor.sidecar import Sidecar
from stepscope.remote import outbox
from stepscope.store import layout
from stepscope.store.events import EVENTS_FILE, EventLog
from stepscope.store.layout import Host

LOG_FILE = "log.txt"
_RESTART_CLAIM_PREFIX = ".after-"

_ENDED_WARNING = (
    "The monitor process has ended. Steps are still recorded; memory, GPUs, stacks of stalls and"
    " exit signals are not."
)
_UNSHIPPED_WARNING = (
    " Nothing more reaches the store until you run `stepscope sync` on this machine."
)


class MonitorHandle(Sidecar):
    """Starts the monitor, and lets the starting process check its health."""

    def __init__(self, host: Host, first_pid: int) -> None:
        self._host = host
        self._has_noted_death = False
        before = layout.read_heartbeat(host.folder)
        if isinstance(before.get("time"), float) and not before.get("ended"):
            self._note("monitor_restarted", silence=time.time() - before["time"])
        # Opened here, it tells how the process ended even if that is before the monitor is up.
        pidfd = open_pidfd(first_pid)
        descriptors = [] if pidfd is None else [pidfd]
        log = host.subfolder(layout.MONITOR_FOLDER) / LOG_FILE
        arguments = [str(host.folder), str(first_pid)]
        try:
            super().__init__("stepscope.monitor.main", arguments, descriptors, log)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def problem(self) -> str | None:
        """Returns a warning for the user, if the monitor has one or has died."""
        has_ended = self.has_ended()  # first, so that the heartbeat is its last
        heartbeat = layout.read_heartbeat(self._host.folder)
        if has_ended and not heartbeat.get("ended"):
            if not (self._has_noted_death or layout.has_live_monitor(heartbeat)):
                self._has_noted_death = True
                self._note("monitor_died")
            is_shipped = outbox.destination(self._host) is not None
            return _ENDED_WARNING + (_UNSHIPPED_WARNING if is_shipped else "")
        return heartbeat.get("problem")

    def warn_if_over_cap(self) -> None:
        if note := layout.read_json(self._host.folder / layout.OVER_CAP_FILE):
            warn_once("cap", str(note.get("text")))

    def _note(self, event: str, **facts: object) -> None:
        """Adds to the monitor's own events, which have no other writer while it is dead."""
        with contextlib.suppress(OSError):
            EventLog(self._host.folder / layout.MONITOR_FOLDER / EVENTS_FILE).write(event, **facts)


def claim_restart(host: Host) -> bool:
    """Claims the right to restart a monitor that has ended or died. One caller gets True."""
    heartbeat = layout.read_heartbeat(host.folder)
    if not isinstance(heartbeat.get("pid"), int) or layout.has_live_monitor(heartbeat):
        return False
    try:
        (host.folder / f"{_RESTART_CLAIM_PREFIX}{heartbeat.get('time')}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def count_restarts(host: Host) -> int:
    return len(list(host.folder.glob(f"{_RESTART_CLAIM_PREFIX}*")))


def start_monitor(host: Host, first_pid: int | None = None) -> MonitorHandle:
    return MonitorHandle(host, first_pid or os.getpid())
