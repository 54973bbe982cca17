"""Keeps up with a run's segments while they are written, sealed, or found damaged."""

from __future__ import annotations

import dataclasses
import tempfile
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.runinfo.processes import Process
from stepscope.runinfo.record import RunRecord
from stepscope.store import schema, sealing
from stepscope.store.decode import decode
from stepscope.store.frame_files import damaged_frame_files
from stepscope.store.layout import Host
from stepscope.store.schema import Array, Columns
from stepscope.store.segments import (
    DamagedSegmentError,
    Segment,
    read_live,
    read_sealed,
    verified_bytes,
)
from stepscope_app.data.digests import Digest

# Live segments this large are sealed into a temporary folder once complete, instead of being held
# in memory: a run recorded without pyarrow has nothing but live segments.
MIN_ROWS_TO_SEAL = 20_000
MAX_CACHED_CHUNKS = 8
_MISSING = "it is missing"


@dataclass(eq=False)
class Chunk:
    """One segment, as the reader holds it."""

    host: Host
    process: Process | None
    segment: Segment
    parquet: Segment | None = None
    shift: int = 0  # to add to the times in that file, which are by its host's own clock
    rows: Array | None = None  # while it is live
    next_row: int = 0
    is_complete: bool = False
    live_columns: Columns | None = None
    digest: Digest | None = None
    time_range: tuple[float, float] = (np.inf, -np.inf)  # Unix seconds, known once it is digested
    hidden_from: float | None = None
    derived: dict[str, Any] = dataclasses.field(default_factory=dict)  # from the digest


class Chunks:
    """The segments of a run, each read once."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._chunks: dict[tuple[str, int, int], Chunk] = {}
        self._cache: OrderedDict[Path, Columns] = OrderedDict()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._unreadable: set[Path] = set()
        self._has_checked_frames = False
        self.versions: dict[str, int] = defaultdict(int)

    def of(self, table: str) -> list[Chunk]:
        """Returns a table's chunks in order of source and sequence."""
        return [self._chunks[key] for key in sorted(self._chunks) if key[0] == table]

    def refresh(self) -> None:
        while True:
            try:
                for host, process, segment in self._record.segments():
                    self._update(host, process, segment)
                break
            except FileNotFoundError:  # It was sealed just now: list again.
                continue
        self._note_missing_segments()
        self._adopt_undescribed_sources()
        if not self._has_checked_frames and self._record.status != "running":
            self._has_checked_frames = True
            for host in self._record.hosts.values():
                for path in damaged_frame_files(host):
                    self._record.damage[path] = "it is damaged"

    def columns(self, chunk: Chunk) -> Columns:
        if chunk.parquet is None:
            assert chunk.live_columns is not None
            return chunk.live_columns
        path = chunk.parquet.path
        columns = self._cache.pop(path, None)
        if columns is None:
            columns = read_sealed(chunk.parquet)
            columns["time"] = columns["time"] + chunk.shift
        self._cache[path] = columns
        if len(self._cache) > MAX_CACHED_CHUNKS:
            self._cache.popitem(last=False)
        return columns

    def _update(self, host: Host, process: Process | None, segment: Segment) -> None:
        chunk = self._chunks.get(segment.key)
        if (chunk is not None and chunk.is_complete) or segment.path in self._unreadable:
            return
        chunk = chunk or Chunk(host, process, segment)
        try:
            has_changed = self._read(chunk, segment)
        except (DamagedSegmentError, PermissionError, IsADirectoryError) as error:
            self._unreadable.add(segment.path)
            self._record.damage[segment.path] = getattr(error, "strerror", None) or str(error)
            return
        if has_changed:
            chunk.digest = None
            self._chunks[segment.key] = chunk
            self.versions[segment.table] += 1

    def _read(self, chunk: Chunk, segment: Segment) -> bool:
        if segment.checksum is not None:
            verified_bytes(segment)
            self._use_parquet(chunk, segment)
            chunk.shift = chunk.host.correction
            return True
        live = read_live(segment, chunk.next_row)
        if live.damage is not None and (live.closed or self._record.status != "running"):
            self._record.damage[segment.path] = live.damage
        has_changed = chunk.rows is None or len(live.rows) > 0
        if has_changed:
            rows = live.rows if chunk.rows is None else np.concatenate([chunk.rows, live.rows])
            columns = decode(segment.table, rows, segment.source, chunk.host.clock_offset)
            chunk.rows, chunk.live_columns = rows, columns
        chunk.next_row, chunk.is_complete = live.end, live.closed
        if live.closed and chunk.live_columns is not None and live.end >= MIN_ROWS_TO_SEAL:
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="stepscope-")
            copy = dataclasses.replace(segment, path=Path(self._scratch.name, segment.path.name))
            self._use_parquet(chunk, sealing.write_sealed(copy, chunk.live_columns))
            return True
        return has_changed

    def _use_parquet(self, chunk: Chunk, parquet: Segment) -> None:
        chunk.parquet, chunk.is_complete = parquet, True
        chunk.rows = chunk.live_columns = None

    def _note_missing_segments(self) -> None:
        """Notes as damage each absent segment that a later one follows, or that the monitor saw."""
        expected = {(table, source, number - 1) for table, source, number in self._chunks if number}
        expected.update(
            (key[0], key[1], key[2])
            for event in self._record.events("segments")
            for key in event["last"]
            if isinstance(key, list) and list(map(type, key)) == [str, int, int]
        )
        # A listing can miss a segment that is just being sealed, so earlier gaps are not kept.
        for path in [path for path, what in self._record.damage.items() if what == _MISSING]:
            del self._record.damage[path]
        for table, source, number in expected.difference(self._chunks):
            stem = f"{table}-{source:x}-{number:06d}"
            if not any(path.name.startswith(stem) for path in self._record.damage):
                self._record.damage[self._record.path / stem] = _MISSING

    def _adopt_undescribed_sources(self) -> None:
        for (table, source, _), chunk in self._chunks.items():
            if table == "calls" and source not in self._record.streams:
                # Its description is written first, so a refresh finds it unless it is damaged.
                self._record.refresh()
                if source not in self._record.streams:
                    members = self.columns(chunk)["stream"] - source
                    last = int(members[members < (1 << schema.MEMBER_BITS) - 1].max(initial=0))
                    folder = chunk.segment.path.parent
                    self._record.adopt_source(folder, source, last + 1 if last else None)
