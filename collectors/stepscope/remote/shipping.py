"""Copies one host's part of a run from its outbox to the store. A round may be repeated at will."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from stepscope import system
from stepscope.remote import backends
from stepscope.store import clocks, layout, schema
from stepscope.store.layout import Host, Json
from stepscope.store.mapped import HEADER_BYTES, npy_header
from stepscope.store.segments import InFlight, Segment, list_segments, read_live

ROUND_SECONDS = 5.0
MAX_PAUSE_SECONDS = 60.0
# A file that grows is sent whole each time, so large rounds are spaced to stay under this rate.
BYTES_A_SECOND = 1_000_000
# Rows are held in memory in loads of this size: after an outage, hours of them may wait.
MAX_LOAD_BYTES = 8_000_000
# Some call is nearly always in flight. One that is older than this may be where a hang began.
NOTABLE_CALL_NS = 1_000_000_000
# A clock that shows whole seconds is read until one of them has been seen to turn.
CLOCK_PROBES, CLOCK_PROBE_SECONDS = 12, 0.09
ROUNDS_BETWEEN_CLOCK_PROBES = 12
_ARRIVED_FILE = ".arrived"  # The store has had the run.


class MissingRunError(Exception):
    """The store answers, but lacks a run that should be there."""


class _Parcel(NamedTuple):
    path: Path
    data: bytes
    version: object
    grows: bool = True


class Shipper:
    def __init__(self, host: Host, store: str) -> None:
        self._host = host
        self._store = store
        self._run = host.folder.parents[1]
        self._remote: backends.Folder | backends.Url | None = None
        self._sent: dict[Path, object] = {}
        self._rows_seen: dict[Path, int] = {}
        self._last_heartbeat: bytes | None = None
        self._clock: clocks.Bracket | None = None
        self._rounds = self._resent_bytes = 0
        self._may_be_last = False
        self.pause = ROUND_SECONDS
        self.last_progress = time.monotonic()

    def ship(
        self, is_final: bool = False, insists: bool = False, may_be_last: bool = False
    ) -> None:
        """`is_final` says that nothing writes any more. `insists` creates a run that is missing.

        `may_be_last` also sends what is still changing: the calls in flight and the latest frames.
        """
        began, self._resent_bytes = time.monotonic(), 0
        self._may_be_last = may_be_last or is_final
        # Read first and sent last: they tell of ends, and so promise that all rows are there.
        heartbeat = layout.read_heartbeat(self._host.folder)
        monitor = self._host.folder / layout.MONITOR_FOLDER
        last = list(self._changed_files(monitor))
        self._introduce(insists)
        for folder in self._host.writer_folders():
            self._ship_writer(folder, is_final, with_files=folder != monitor)
        for name in (layout.EVIDENCE_FOLDER, layout.CONSOLE_FOLDER):
            for parcel in self._changed_files(self._host.folder / name):
                self._send(parcel)
        for parcel in last:
            self._send(parcel)
        self._remove_replaced()
        wanted_pause = self._resent_bytes / BYTES_A_SECOND
        self.pause = min(max(ROUND_SECONDS, wanted_pause), MAX_PAUSE_SECONDS)
        self._send_heartbeat(heartbeat, is_final, self.pause + time.monotonic() - began)

    @property
    def _target(self) -> backends.Folder | backends.Url:
        self._remote = self._remote or backends.connect(self._store)
        return self._remote

    def _key(self, path: Path) -> str:
        return path.relative_to(self._run.parent).as_posix()

    def _introduce(self, insists: bool) -> None:
        """The manifest and the host. Also finds out whether the store is as it was left."""
        path = self._run / layout.MANIFEST_FILE
        ours, theirs = layout.read_manifest(self._run), self._target.get(self._key(path))
        was_there = self._host.folder / _ARRIVED_FILE
        if theirs is None:
            # Else a mount that has dropped out would be filled in, or a run that was deleted.
            if not insists and (ours.get("joined") or was_there.exists()):
                raise MissingRunError(f"it has no run {self._run.name}")
            self._target.create()
        if self._rounds % ROUNDS_BETWEEN_CLOCK_PROBES == 0:
            self._read_clock()
        self._rounds += 1
        if theirs is None or _is_older_copy(theirs, ours):
            self._target.put(self._key(path), path.read_bytes())
        with contextlib.suppress(OSError):
            was_there.touch()
        heartbeat = self._target.get(self._key(self._host.folder / layout.HEARTBEAT_FILE))
        if heartbeat is None or heartbeat != self._last_heartbeat:
            self._take_stock()
        path = self._host.folder / layout.HOST_FILE
        description = {**json.loads(path.read_bytes()), "shipped": True, "store_clock": self._clock}
        if self._sent.get(path) != description:
            self._send(_Parcel(path, json.dumps(description).encode(), description))

    def _take_stock(self) -> None:
        self._sent = {}
        for key, entry in self._target.files(self._key(self._host.folder)).items():
            path = self._run.parent / key
            self._sent[path] = entry.size if _never_changes(path) else None

    def _read_clock(self) -> None:
        memory = self._host.folder / ".store-clock"
        self._clock = self._clock or clocks.Bracket.read((layout.read_json(memory) or {}).get("of"))
        # After a reboot the clock that the rows were stamped by is gone.
        if not self._host.is_this_machine:
            return
        key = f".clock-{self._host.folder.name}-{os.getpid()}"
        for _ in range(1 if self._clock else CLOCK_PROBES):
            bracket = clocks.measure(
                lambda: self._target.put(key, b"?"),
                lambda: self._target.stamp(key),
                self._host.clock_offset,
            )
            if bracket is None:
                break
            self._clock = (self._clock or bracket).narrowed(bracket)
            if self._clock.high - self._clock.low < 2e9 * CLOCK_PROBE_SECONDS:
                break
            time.sleep(CLOCK_PROBE_SECONDS)
        with contextlib.suppress(PermissionError):  # Some credentials may only add.
            self._target.delete(key)
        with contextlib.suppress(OSError):
            layout.write_json(memory, {"of": self._clock})

    def _ship_writer(self, folder: Path, is_final: bool, with_files: bool) -> None:
        load: list[_Parcel] = []
        is_moving = False
        for parcel in self._changed_segments(folder, is_final):
            load.append(parcel)
            is_moving |= parcel.grows and parcel.path.name.startswith("frames-")
            if sum(len(one.data) for one in load) >= MAX_LOAD_BYTES:
                self._send_rows(folder, load, with_files)
                load = []
        self._send_rows(folder, load, with_files)
        # The latest frames change at each step, and matter once the steps have stopped.
        rings = folder.glob("ring-*") if self._may_be_last or not is_moving else ()
        for path in (folder / layout.OPEN_PHASES_FILE, *rings):
            with contextlib.suppress(FileNotFoundError):
                data = path.read_bytes()
                if self._sent.get(path) != (digest := xxh3_64_intdigest(data)):
                    self._send(_Parcel(path, data, digest))

    def _send_rows(self, folder: Path, load: list[_Parcel], with_files: bool) -> None:
        # After the rows were read and before they are sent, since the events say what they are.
        for parcel in [*(self._changed_files(folder) if with_files else ()), *load]:
            self._send(parcel)

    def _changed_segments(self, folder: Path, is_final: bool) -> Iterator[_Parcel]:
        for segment in list_segments(folder):
            if segment.checksum is not None:
                yield from self._unsent(segment)
                continue
            try:
                yield from self._snapshot(segment, is_final)
            except FileNotFoundError:  # sealed just now
                for sealed in list_segments(folder):
                    if sealed.key == segment.key and sealed.checksum is not None:
                        yield from self._unsent(sealed)

    def _unsent(self, sealed: Segment) -> Iterator[_Parcel]:
        if self._sent.get(sealed.path) != sealed.path.stat().st_size:
            data = sealed.path.read_bytes()
            yield _Parcel(sealed.path, data, len(data), grows=False)

    def _snapshot(self, segment: Segment, is_final: bool) -> Iterator[_Parcel]:
        """A live segment cut to its rows, unless the store has those."""
        first_row = 0 if is_final else self._rows_seen.get(segment.path, 0)
        live = read_live(segment, first_row, past_holes=is_final)
        call = live.in_flight
        if call and not self._may_be_last and system.now() - call.start < NOTABLE_CALL_NS:
            call = None
        self._rows_seen[segment.path] = 0 if live.damage else live.end
        version = live.end, live.closed, call
        if self._sent.get(segment.path) == version:
            return
        if live.damage is not None:
            yield _Parcel(segment.path, segment.path.read_bytes(), version)
            return
        with open(segment.path, "rb") as file:
            file.seek(HEADER_BYTES)
            rows = file.read(live.end * schema.ROWS[segment.table].size)
        header = npy_header(schema.FIELDS[segment.table], live.end + 1)
        yield _Parcel(segment.path, header + rows + _last_row(segment, live.closed, call), version)

    def _changed_files(self, folder: Path) -> Iterator[_Parcel]:
        """Text files and kept frames: those whose size tells whether they have changed."""
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix in (".jsonl", ".txt") or folder.name == layout.EVIDENCE_FOLDER:
                try:
                    size = path.stat().st_size
                    data = path.read_bytes() if size and size != self._sent.get(path) else None
                except FileNotFoundError:
                    continue
                if data:
                    yield _Parcel(path, data, len(data), grows=not _never_changes(path))

    def _send(self, parcel: _Parcel) -> None:
        self._target.put(self._key(parcel.path), parcel.data)
        self._sent[parcel.path] = parcel.version
        if parcel.grows:
            self._resent_bytes += len(parcel.data)
        self.last_progress = time.monotonic()

    def _remove_replaced(self) -> None:
        """Only what the recorder drops by itself: a cleaned-up disk must not empty the store."""
        sealed = {_stem(path) for path in self._sent if path.suffix == ".parquet"}
        for path, version in list(self._sent.items()):
            is_replaced = path.suffix == ".npy" and _stem(path) in sealed
            is_passing = path.name.startswith("ring-") or path.parent.name == layout.CONSOLE_FOLDER
            is_dropped = is_passing and version is not None and path.parent.exists()
            if (is_replaced or is_dropped) and not path.exists():
                with contextlib.suppress(PermissionError):
                    self._target.delete(self._key(path))
                del self._sent[path]
                self._rows_seen.pop(path, None)

    def _send_heartbeat(self, heartbeat: Json, is_final: bool, interval: float) -> None:
        if is_final and not heartbeat.get("ended"):  # The monitor died, and its count fell behind.
            heartbeat["steps"] = None
        if "time" not in heartbeat:  # The monitor has yet to beat, or never did.
            heartbeat["time"] = (self._host.folder / layout.HOST_FILE).stat().st_mtime
        data = json.dumps({**heartbeat, "ended": is_final, "interval": interval}).encode()
        self._target.put(self._key(self._host.folder / layout.HEARTBEAT_FILE), data)
        self._last_heartbeat = data


def _never_changes(path: Path) -> bool:
    return path.suffix == ".parquet" or path.parent.name == layout.EVIDENCE_FOLDER


def _stem(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])


def _is_older_copy(theirs: bytes, ours: Json) -> bool:
    """Of hosts that each created the run, the one whose manifest got there keeps it up."""
    try:
        manifest = json.loads(theirs)
        is_stand_in = manifest.get("joined") and not ours.get("joined")
        return bool(is_stand_in or (manifest["created"] == ours["created"] and manifest != ours))
    except (ValueError, KeyError, AttributeError):
        return not ours.get("damaged")


def _last_row(segment: Segment, is_closed: bool, call: InFlight | None) -> bytes:
    row = bytearray(schema.ROWS[segment.table].size)
    if is_closed:
        row[-1] = schema.CLOSED
    elif call is not None:
        kinds = {name: kind for kind, name in schema.CALL_NAMES.items()}
        row[:8], row[-1] = call.start.to_bytes(8, "little"), schema.IN_FLIGHT + kinds[call.call]
    return bytes(row)
