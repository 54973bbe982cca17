"""Starts stepscope's side processes so that the program cannot feel them."""

from __future__ import annotations

import os

from stepscope.monitor.samplers.exits import open_pidfd
from stepscope.monitor.sidecar import Sidecar as Sidecar
from stepscope.remote import outbox
from stepscope.store import layout
from stepscope.store.layout import Host

LOG_FILE = "log.txt"
SUCCESSION_PREFIX = ".after-"

_ENDED_WARNING = (
    "The monitor process has ended. Steps are still recorded; memory, GPUs, stacks of stalls and"
    " exit signals are not."
)
_UNSHIPPED_WARNING = (
    " Nothing more reaches the store until you run `stepscope sync` on this machine."
)


class MonitorLink(Sidecar):
    """What a recording process knows of its monitor."""

    def __init__(self, host: Host, first_pid: int) -> None:
        self._host = host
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
        """A warning for the user, if the monitor has one or has died."""
        heartbeat = layout.read_heartbeat(self._host.folder)
        if self.has_ended() and not heartbeat.get("ended"):
            is_shipped = outbox.destination(self._host) is not None
            return _ENDED_WARNING + (_UNSHIPPED_WARNING if is_shipped else "")
        return heartbeat.get("problem")


def claim_succession(host: Host) -> bool:
    """True for one caller, if the host's monitor has ended or died and so a new one is due."""
    heartbeat = layout.read_heartbeat(host.folder)
    if not isinstance(heartbeat.get("pid"), int) or layout.has_live_monitor(heartbeat):
        return False
    try:
        (host.folder / f"{SUCCESSION_PREFIX}{heartbeat.get('time')}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def count_restarts(host: Host) -> int:
    return len(list(host.folder.glob(f"{SUCCESSION_PREFIX}*")))


def start_monitor(host: Host, first_pid: int | None = None) -> MonitorLink:
    return MonitorLink(host, first_pid or os.getpid())
