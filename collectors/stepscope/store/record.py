"""Everything in a run's folder but the rows: processes, streams, events, status and damage."""

from __future__ import annotations

import operator
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from stepscope import system
from stepscope.errors import StepscopeError
from stepscope.store import layout, schema
from stepscope.store.console import ConsoleReader
from stepscope.store.decode import decode
from stepscope.store.events import EVENTS_FILE, Event, EventTail
from stepscope.store.layout import Host, Json
from stepscope.store.open_phases import read_open_phases
from stepscope.store.processes import STATUS_OF_END, Process, decide_end
from stepscope.store.segments import (
    DamagedSegmentError,
    Segment,
    list_segments,
    read_live,
    read_sealed,
)
from stepscope.store.streams import Stream, build_streams

# A run on another machine counts as dead when its monitor has been silent this long.
HEARTBEAT_TIMEOUT_SECONDS = 15.0
# A process has just died, and its monitor is about to write down how.
VERDICT_WAIT_SECONDS = 3.0

_WORST_FIRST = ("crashed", "failed", "killed", "interrupted", "lost", "finished")


@dataclass(frozen=True)
class Position:
    """The call that a stream is in, or else the last one that it finished."""

    stream: Stream
    call: str
    in_flight: bool
    episode: int
    step: int
    since: float

    def __str__(self) -> str:
        place = f"episode {self.episode}, step {self.step} of {self.stream.name}"
        return f"in {self.call}() at {place}" if self.in_flight else f"after {place}"


class _Writer:
    def __init__(self, host: Host, folder: Path) -> None:
        self.host = host
        self.folder = folder
        self.tail = EventTail(folder / EVENTS_FILE)
        self.process: Process | None = None


class RunRecord:
    """`refresh` reads only what was added since the last time."""

    def __init__(self, path: Path, wait_for_verdict: bool = True) -> None:
        self.path = path
        self.hosts: dict[Path, Host] = {}
        self.processes: list[Process] = []
        self.streams: dict[int, Stream] = {}
        self.names: dict[int, str] = {}
        self.damage: dict[Path, str] = {}
        self.heartbeats: dict[Path, Json] = {}
        self._events: dict[str, list[Event]] = defaultdict(list)
        self._writers: dict[Path, _Writer] = {}
        self._by_pid: dict[tuple[Path, int], list[Process]] = defaultdict(list)
        self._consoles: dict[Path, ConsoleReader] = {}
        self._console: list[Event] = []
        self._wait_for_verdict = wait_for_verdict
        self.refresh()

    @property
    def id(self) -> str:
        return str(self.manifest["id"])

    @property
    def name(self) -> str:
        return str(self.manifest["name"])

    @property
    def status(self) -> str:
        if self.manifest.get("imported"):
            return "imported"
        leaders = [process for process in self.processes if process.leads]
        workers = list(dict.fromkeys(stream.process for stream in self.streams.values()))
        statuses = [STATUS_OF_END[process.end.kind] for process in leaders]
        if not leaders:
            # A pool ends its idle workers with SIGTERM.
            ends = [process.end.kind for process in workers or self.processes]
            statuses = ["finished" if end == "terminated" else STATUS_OF_END[end] for end in ends]
        elif set(statuses) == {"finished"} and not any(one.last("finished") for one in leaders):
            statuses += ["running" for process in workers if process.end.kind == "running"]
        if "running" in statuses:
            return "running"
        is_starting = not statuses and time.time() - self.manifest["created"] < 2
        return "running" if is_starting else min(statuses, key=_WORST_FIRST.index, default="lost")

    @property
    def state(self) -> object:
        """Differs whenever a refresh has found something new."""
        ends = tuple(process.end.kind for process in self.processes)
        return sum(map(len, self._events.values())), ends, self.status, self.name

    def events(self, kind: str) -> list[Event]:
        """Each also has `time` in Unix seconds, `host`, and the `process` that it is about."""
        return self._events.get(kind, [])

    def process_at(self, host: Host, pid: int, moment: float) -> Process | None:
        candidates = self._by_pid.get((host.folder, pid), [])
        begun = [process for process in candidates if process.start <= moment]
        return begun[-1] if begun else next(iter(candidates), None)

    def refresh(self) -> None:
        deadline = time.monotonic() + VERDICT_WAIT_SECONDS * self._wait_for_verdict
        try:
            self._read()
            while self._awaits_verdict() and time.monotonic() < deadline:
                time.sleep(0.02)
                self._read()
        except OSError as error:
            raise StepscopeError(
                f"Cannot read the run at {self.path}: {error.strerror} ({error.filename})."
                " Check that it is still there, and its permissions."
            ) from None

    def segments(self) -> list[tuple[Host, Process | None, Segment]]:
        """Each with the process that wrote it; None for the monitor."""
        return [
            (writer.host, writer.process, segment)
            for writer in self._writers.values()
            if writer.folder.is_dir()
            for segment in list_segments(writer.folder)
        ]

    def console(self) -> list[Event]:
        """The lines in order of time, each with `time` and `host`."""
        has_changed = False
        for folder, host in self.hosts.items():
            reader = self._consoles.get(folder) or self._consoles.setdefault(
                folder, ConsoleReader(host)
            )
            has_changed |= reader.refresh()
            for tail in reader.tails.values():
                self._note_damage(tail)
        if has_changed:
            lines = (line for reader in self._consoles.values() for line in reader.lines())
            self._console = sorted(lines, key=operator.itemgetter("time"))
        return self._console

    @property
    def has_dropped_console_lines(self) -> bool:
        return any(reader.has_dropped_lines for reader in self._consoles.values())

    def open_phases(self, process: Process) -> list[tuple[str, float]]:
        """The name and start of each phase that the process is in, or died in; outermost first."""
        return [
            (self.names.get(name, "?"), (start + process.host.clock_offset) / 1e9)
            for folder in process.folders
            for start, name in read_open_phases(folder)
        ]

    def position(self, process: Process) -> Position | None:
        """The innermost call in flight; if there is none, the process's latest call."""
        chains: dict[int, list[Segment]] = defaultdict(list)
        for folder in filter(Path.is_dir, process.folders):
            for segment in list_segments(folder):
                if segment.table == "calls" and segment.source in self.streams:
                    chains[segment.source].append(segment)
        try:
            positions = [self._position_in(chain, process.host) for chain in chains.values()]
        except FileNotFoundError:  # sealed just now
            return self.position(process)
        return max(filter(None, positions), key=lambda at: (at.in_flight, at.since), default=None)

    def _position_in(self, chain: list[Segment], host: Host) -> Position | None:
        stream = self.streams[chain[0].source]
        in_flight, last = None, None
        for segment in reversed(chain):
            try:
                if segment.checksum is None:
                    live = read_live(segment)
                    in_flight = live.in_flight if segment is chain[-1] else in_flight
                    calls = decode("calls", live.rows, segment.source, host.clock_offset)
                else:
                    calls = read_sealed(segment)
            except DamagedSegmentError:
                continue
            rows = (calls["stream"] == stream.id).nonzero()[0]
            if len(rows) or len(calls["stream"]):
                last = {
                    name: column[rows[-1] if len(rows) else -1].item()
                    for name, column in calls.items()
                }
                stream = self.streams.get(last["stream"], stream)
                break
        episode, step = (last["episode"], last["step"]) if last else (0, 0)
        if in_flight is not None:
            if in_flight.call == "reset":
                episode, step = episode + (last is not None), 0
            since = (in_flight.start + host.clock_offset) / 1e9
            return Position(
                stream, in_flight.call, True, episode, step + (in_flight.call == "step"), since
            )
        if last is None:
            return None
        call = schema.CALL_NAMES.get(last["kind"], "step")
        return Position(stream, call, False, episode, step, (last["time"] + last["duration"]) / 1e9)

    def _read(self) -> None:
        self.manifest = layout.read_manifest(self.path)
        if self.manifest.get("damaged"):
            self.damage[self.path / layout.MANIFEST_FILE] = "it is missing or damaged"
        # Before the events: a process that is dead by now has written all of them.
        alive = {process: self._is_alive(process) for process in self.processes}
        fresh: list[tuple[_Writer, Event]] = []
        for folder in layout.host_folders(self.path):
            host = self.hosts.get(folder) or self.hosts.setdefault(folder, Host.read(folder))
            if host.damaged:
                self.damage[folder / layout.HOST_FILE] = "it is missing or damaged"
            self.heartbeats[folder] = layout.read_json(folder / layout.HEARTBEAT_FILE) or {}
            for path in host.writer_folders():
                writer = self._writers.get(path) or self._writers.setdefault(
                    path, _Writer(host, path)
                )
                fresh.extend((writer, event) for event in writer.tail.read())
        fresh.sort(key=lambda pair: (pair[1]["event"] not in ("started", "seen"), pair[1]["at"]))
        for writer, event in fresh:
            self._take(writer, event)
        if any(event["event"] in ("source", "source_closed", "covered") for _, event in fresh):
            self.streams = build_streams(self.processes)
        newcomers = [process for process in self.processes if process not in alive]
        changed = {event["process"] for _, event in fresh}
        for process, is_alive in alive.items():
            if process in changed or process.end.kind == "running":
                process.end = decide_end(process, is_alive)
        if fresh:
            self._label_processes()
        if newcomers:
            self._read()
        for writer in self._writers.values():
            self._note_damage(writer.tail)

    def _take(self, writer: _Writer, event: Event) -> None:
        kind, host = event["event"], writer.host
        event["time"] = (event["at"] + host.clock_offset) / 1e9
        event["host"] = host
        if kind in ("started", "seen"):
            process: Process | None = self._introduce(writer, event)
        elif isinstance(event.get("pid"), int):
            process = self.process_at(host, event["pid"], event["time"])
        else:
            process = writer.process or self._stand_in(writer, event["time"])
        event["process"] = process
        if process is not None:
            process.events.append(event)
        if kind == "name":
            self.names[event["id"]] = event["text"]
        self._events[kind].append(event)

    def _introduce(self, writer: _Writer, event: Event) -> Process:
        known = self._by_pid[writer.host.folder, event["pid"]]
        birth = event["birth"]
        process = next((one for one in known if birth is None or one.birth in (None, birth)), None)
        if process is None:
            process = Process(writer.host, event["pid"], birth, event["time"])
            known.append(process)
            self.processes.append(process)
        process.start = min(process.start, event["time"])
        process.birth = process.birth or birth
        for field, kind in (
            ("parent", int),
            ("name", str),
            ("rank", str),
            ("descriptor_limit", int),
        ):
            if isinstance(event.get(field), kind):
                setattr(process, field, event[field])
        if isinstance(event.get("command"), list) and (
            event["event"] == "seen" or not process.command
        ):
            process.command = [str(word) for word in event["command"]]
        if event["event"] == "started":
            process.role = process.role if process.leads else event["role"]
            process.is_interactive |= bool(event.get("interactive"))
            process.folders.append(writer.folder)
            writer.process = process
        return process

    def _stand_in(self, writer: _Writer, moment: float) -> Process | None:
        """For a process whose first event is damaged, by the pid in its folder's name."""
        pid = writer.folder.name.partition("-")[0]
        if not pid.isdecimal():
            return None
        event = {
            "event": "started",
            "pid": int(pid),
            "birth": None,
            "role": "worker",
            "time": moment,
        }
        return self._introduce(writer, event)

    def adopt_source(self, folder: Path, source: int, members: int | None) -> None:
        """Give rows whose `source` event is damaged a stream, so that they are not lost."""
        writer = self._writers[folder]
        process = writer.process or self._stand_in(writer, self.manifest["created"])
        if process is not None:
            process.events[:] = [
                e for e in process.events if (e["event"], e.get("source")) != ("source", source)
            ]
            event = {"event": "source", "source": source, "name": "unnamed", "members": members}
            process.events.append({**event, "workers": [], "time": process.start})
            self.streams = build_streams(self.processes)
            self.damage.setdefault(writer.tail.path, "a stream's description is missing")

    def _label_processes(self) -> None:
        labels = {}
        for source in self.events("source"):
            for index, pid in enumerate(source["workers"]):
                if isinstance(pid, int):
                    labels[self.process_at(source["host"], pid, source["time"])] = f"worker {index}"
        others = 0
        has_streams = {stream.process for stream in self.streams.values()}
        for process in sorted(self.processes, key=lambda one: (one.birth or 0, one.pid)):
            described = process.last("label")
            if described is not None:
                process.label = str(described.get("text"))
            elif process in labels:
                process.label = labels[process]
            elif process.leads:
                process.label = "trainer" if process.rank is None else f"rank {process.rank}"
            elif process in has_streams and self._has_recording_parent(process):
                process.label, others = f"worker {len(labels) + others}", others + 1
            else:
                process.label = process.name

    def _has_recording_parent(self, process: Process) -> bool:
        parent = self.process_at(process.host, process.parent or 0, process.start)
        return parent is None or bool(
            parent.role and (parent.role != "command" or len(parent.folders) > 1)
        )

    def _is_alive(self, process: Process) -> bool:
        if process.end.kind != "running":
            return False
        host = process.host
        if host.is_this_machine:
            return system.is_alive(process.pid, process.birth)
        heartbeat = self.heartbeats.get(host.folder, {})
        beat = heartbeat.get("time")
        is_fresh = isinstance(beat, float) and abs(time.time() - beat) < HEARTBEAT_TIMEOUT_SECONDS
        return is_fresh and not heartbeat.get("ended") and not host.has_rebooted

    def _awaits_verdict(self) -> bool:
        for process in self.processes:
            is_open = process.role and process.end.kind != "running" and not process.last("ended")
            if is_open and not process.last("finished") and process.host.is_this_machine:
                heartbeat = self.heartbeats.get(process.host.folder, {})
                if not heartbeat:  # The monitor may still be starting.
                    return bool(0 <= time.time() - process.start < VERDICT_WAIT_SECONDS)
                pid, birth = heartbeat.get("pid"), heartbeat.get("birth")
                is_working = isinstance(pid, int) and system.is_alive(pid, birth)
                return is_working and not heartbeat.get("ended") and self._is_original(heartbeat)
        return False

    def _is_original(self, heartbeat: Json) -> bool:
        """In a copy of a live run, the heartbeat grows old while the monitor lives."""
        beat = heartbeat.get("time")
        return isinstance(beat, float) and time.time() - beat < VERDICT_WAIT_SECONDS

    def _note_damage(self, tail: EventTail) -> None:
        is_cut = tail.ends_mid_line and self.status != "running"
        if tail.damaged_lines or is_cut:
            self.damage[tail.path] = f"{tail.damaged_lines + is_cut} damaged lines were skipped"
