"""The process that follows a run: it sends each fault once, and asks the launcher to stop."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path

from stepscope import system, words
from stepscope.errors import StepscopeError
from stepscope.monitor.alerts.faults import Alert, Faults, faults_of
from stepscope.monitor.alerts.launch import STOP_FILE, urls_in_environment
from stepscope.monitor.alerts.sender import Message, Sender
from stepscope.monitor.sidecar import ignore_stop_signals, split_arguments
from stepscope.remote import locations
from stepscope.runinfo import catalog
from stepscope.runinfo.record import RunRecord
from stepscope.store import layout
from stepscope.store.events import EVENTS_FILE, EventLog
from stepscope.store.layout import Host

# Between two readings it waits this many times as long as one took, within these seconds.
PAUSE_FACTOR, MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 9, 1.0, 5.0
# A young run's warning may be gone in a moment, as a leak that was only loading is.
CONFIRMING_SECONDS = 4.0
# Of one problem, so many stalls are each reported, with their ends.
MAX_STALLS = 3
MAX_FINAL_SENDING_SECONDS = 30.0
# In a store that is elsewhere, another host's follower shows up within this time.
SHIPPING_SECONDS = 7.0
MAX_FAILED_READINGS = 10
SAME_START_SECONDS = 0.01


class Follower:
    def __init__(self, host: Host, channel: str, stop_on: str) -> None:
        self._host, self._channel, self._stop_on = host, channel, stop_on
        self._run = host.folder.parents[1]
        self._events = EventLog(host.subfolder(layout.MONITOR_FOLDER) / EVENTS_FILE)
        urls, self._began = urls_in_environment(), time.time()
        self._identity = [os.getpid(), system.process_birth(os.getpid())]
        if urls:
            self._events.write("notifier", channel=channel, identity=self._identity)
        self._senders = [
            Sender(url, functools.partial(self._note_problem, number))
            for number, url in enumerate(urls, 1)
        ]
        self._sent: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._stalls: dict[float, Alert] = {}  # those that were reported while they lasted
        self._ended: set[float] = set()

    def run(self) -> None:
        if not self._stop_on and self._has_elder(RunRecord(self._run), only_here=True):
            return
        faults: Faults | None = None
        failures = 0
        while self._host.folder.exists() and failures < MAX_FAILED_READINGS:
            began = time.monotonic()
            try:
                path = self._shared_run()
                faults = faults if faults and faults.record.path == path else faults_of(path)
                alerts, failures = faults.read(), 0
                is_last = not faults.record.is_growing
                self._act(faults.record, alerts, is_last)
                if is_last:
                    break
            except Exception:  # A segment that is just being sealed, or a store that is away.
                faults, failures = None, failures + 1
            pause = PAUSE_FACTOR * (time.monotonic() - began)
            time.sleep(min(max(MIN_PAUSE_SECONDS, pause), MAX_PAUSE_SECONDS))
        if failures >= MAX_FAILED_READINGS:
            self._note_problem(0, "stopped, since the run could not be read")
        deadline = time.monotonic() + MAX_FINAL_SENDING_SECONDS
        for sender in self._senders:
            sender.finish(deadline)

    def _shared_run(self) -> Path:
        """Returns the store's copy if other hosts record there too, and else this machine's."""
        store = locations.store_of(self._run)
        if locations.is_shipped_to(store):
            with contextlib.suppress(StepscopeError):
                if len(RunRecord(path := catalog.find_run(self._run.name, store), False).hosts) > 1:
                    return path
        return self._run

    def _act(self, record: RunRecord, alerts: list[Alert], is_last: bool) -> None:
        at = time.time()
        self._first_seen = {one.key: self._first_seen.get(one.key, at) for one in alerts}
        alerts = [
            one
            for one in alerts
            if one.is_certain or is_last or at - self._first_seen[one.key] >= CONFIRMING_SECONDS
        ]
        severities = {"": (), "error": ("error",), "warning": ("error", "warning")}[self._stop_on]
        for alert in [one for one in alerts if one.severity in severities][:1]:
            layout.write_json(self._host.folder / STOP_FILE, {"text": alert.text})
        is_shipped = locations.is_shipped_to(locations.store_of(self._run))
        is_early = is_shipped and not is_last and at - self._began < SHIPPING_SECONDS
        if self._senders and not is_early and not self._has_elder(record):
            own = (one for one in record.events("alerted") if one["channel"] == self._channel)
            self._sent.update(one["key"] for one in own)
            self._report(record, alerts)

    def _report(self, record: RunRecord, alerts: list[Alert]) -> None:
        for alert in alerts:
            known = [start for start in self._stalls if _has_start(alert, start)]
            earlier = sum(one.key == alert.key for one in self._stalls.values())
            if alert.is_ongoing and max(alert.starts) not in known and earlier < MAX_STALLS:
                self._stalls[max(alert.starts)] = alert
                self._send(record, f"{alert.key} {earlier}", alert)
            elif not (known or alert.is_ongoing):
                self._send(record, alert.key, alert)
        for start, alert in self._stalls.items():
            is_over = not any(one.is_ongoing and _has_start(one, start) for one in alerts)
            if is_over and start not in self._ended:
                self._ended.add(start)
                after = next((one for one in alerts if _has_start(one, start)), None)
                text = f"The stall has ended. The run's status is now: {record.status}."
                text += f" {after.text}" if after else ""
                self._send(
                    record, f"ended {start}", Alert("", "info", "Stall ended", text, alert.place)
                )

    def _send(self, record: RunRecord, key: str, alert: Alert) -> None:
        if key in self._sent:
            return
        self._sent.add(key)
        with contextlib.suppress(OSError):
            self._events.write("alerted", channel=self._channel, key=key)
        lead = "" if alert.severity == "info" else f"{alert.severity}: "
        where = ", ".join(filter(None, [f"run {record.name} ({record.id})", alert.place]))
        body = f"{alert.text}\n\n{words.capital(where)}.\nstepscope diagnose {record.id}"
        message = Message(f"stepscope {lead}{alert.title} in {record.name}", body, alert.severity)
        with contextlib.suppress(Exception):
            message = message._replace(pictures=alert.pictures())
        for sender in self._senders:
            sender.send(message)

    def _has_elder(self, record: RunRecord, only_here: bool = False) -> bool:
        """Whether a follower of the same channel began earlier, and is still at work."""
        for one in sorted(record.events("notifier"), key=lambda event: event["time"]):
            host = one["host"]
            if one["channel"] != self._channel:
                continue
            if host.folder.name == self._host.folder.name:
                if one["identity"] == self._identity:
                    return False
                if system.is_alive(*one["identity"]):
                    return True
                continue
            seen = record.last_heartbeat_time(host) or one["time"]
            is_of_this_job = seen >= self._began - SHIPPING_SECONDS
            if is_of_this_job and not only_here and host not in record.silent_hosts():
                return True
        return False

    def _note_problem(self, number: int, problem: str) -> None:
        with contextlib.suppress(OSError):
            self._events.write("alert_problem", number=number, problem=problem)


def _has_start(alert: Alert, start: float) -> bool:
    return any(abs(one - start) < SAME_START_SECONDS for one in alert.starts)


def main(arguments: list[str]) -> None:
    (host_folder, channel, stop_on), _ = split_arguments(arguments)
    ignore_stop_signals()
    Follower(Host.read(Path(host_folder)), channel, stop_on).run()
    os._exit(0)  # A thread may hang on a service.
