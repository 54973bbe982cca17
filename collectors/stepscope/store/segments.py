"""Finds segments and reads them as columns, the same whether they are live or sealed."""

from __future__ import annotations

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from stepscope.store import schema
from stepscope.store.decode import decode
from stepscope.store.mapped import HEADER_BYTES, npy_header
from stepscope.store.schema import Array, Columns

_NAME = re.compile(r"([a-z_]+)-([0-9a-f]{1,16})-(\d+)\.(?:npy|([0-9a-f]{16})\.parquet)")
# A longer listing takes several reads, and can miss both files of a segment sealed between two.
_ONE_READ_NAMES = 200
_LARGEST_KIND = {"calls": schema.ANCHOR, "signals": schema.GC}
# No run lasts 2^56 ns (over two years): a row further than that from its neighbours is garbage.
_LONGEST_RUN_NS = 1 << 56


class DamagedSegmentError(Exception):
    """Nothing of the file can be trusted."""


@dataclass(frozen=True)
class Segment:
    path: Path
    table: str
    source: int
    sequence: int
    checksum: str | None  # of a sealed file

    @property
    def key(self) -> tuple[str, int, int]:
        """Stays the same when the segment is sealed."""
        return self.table, self.source, self.sequence


@dataclass(frozen=True)
class InFlight:
    """A call that has begun and not returned."""

    call: str
    start: int


@dataclass(frozen=True)
class LiveRows:
    rows: Array
    end: int  # where a later read should go on
    closed: bool
    in_flight: InFlight | None
    damage: str | None


def list_segments(folder: Path) -> list[Segment]:
    """In order. A segment that is just being sealed is listed twice, the sealed file first."""
    names = set(os.listdir(folder))
    if len(names) > _ONE_READ_NAMES:
        names.update(os.listdir(folder))
    matches = filter(None, map(_NAME.fullmatch, names))
    found = [
        Segment(folder / match[0], match[1], int(match[2], 16), int(match[3]), match[4])
        for match in matches
        if match[1] in schema.FIELDS
    ]
    return sorted(found, key=lambda segment: (segment.key, segment.checksum is None))


def read_live(segment: Segment, first_row: int = 0) -> LiveRows:
    """The complete rows from `first_row` on. The writer may be at work meanwhile."""
    dtype = schema.dtype_of(segment.table)
    with open(segment.path, "rb", buffering=0) as file:
        header = file.read(HEADER_BYTES)
        capacity = max(0, os.fstat(file.fileno()).st_size - HEADER_BYTES) // dtype.itemsize

        def read(count: int) -> Array:
            file.seek(HEADER_BYTES + first_row * dtype.itemsize)
            data = file.read(max(0, count) * dtype.itemsize)
            return np.frombuffer(data, dtype, len(data) // dtype.itemsize)

        # Count first and copy afterwards: one pass could catch half of a row that is being written.
        seen = read(capacity - first_row)
        written = np.flatnonzero(_is_written(seen["kind"], segment.table))
        count = int(written[-1]) + 1 if len(written) else 0
        after = seen[count : count + 1]
        closed = bool(len(after) and after["kind"][0] == schema.CLOSED)
        rows = seen[:count] if closed else read(count)

    intact = _is_written(rows["kind"], segment.table) & _is_plausible(rows)
    # A kill can fall between claiming a new segment's space and writing its header.
    is_unused = header == bytes(HEADER_BYTES) and not count
    damage = None
    if not intact.all():
        damage = f"{int((~intact).sum())} damaged rows were skipped"
        rows = rows[intact]
    elif header != npy_header(schema.FIELDS[segment.table], capacity) and not is_unused:
        damage = "it is cut short or its header is damaged; the complete rows were read"
    in_flight = _in_flight(after) if segment.table == "calls" else None
    return LiveRows(rows, first_row + count, closed, in_flight, damage)


def read_sealed(segment: Segment, columns: list[str] | None = None) -> Columns:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(io.BytesIO(verified_bytes(segment))).read(columns, use_threads=False)
    result = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if pa.types.is_fixed_size_binary(column.type):
            width = column.type.byte_width
            data = np.frombuffer(column.buffers()[1], np.uint8, len(column) * width)
            result[name] = data.reshape(-1, width)
        else:
            result[name] = column.to_numpy(zero_copy_only=False)
    return result


def verified_bytes(segment: Segment) -> bytes:
    data = segment.path.read_bytes()
    if xxh3_64_hexdigest(data) != segment.checksum:
        raise DamagedSegmentError("it does not match its checksum, so its rows were skipped")
    return data


def empty_columns(table: str) -> Columns:
    return decode(table, np.zeros(0, schema.dtype_of(table)), 0, 0)


def _is_written(kinds: Array, table: str) -> Array:
    written: Array = (kinds != schema.EMPTY) & (kinds <= _LARGEST_KIND.get(table, schema.ROW))
    return written


def _is_plausible(rows: Array) -> Array:
    starts = rows["start"]
    if not len(rows):
        return np.ones(0, bool)
    middle = int(np.sort(starts[:: max(1, len(rows) // 64)])[min(len(rows), 64) // 2])
    middle = min(max(middle, 0), 1 << 62)
    plausible: Array = (starts > max(0, middle - _LONGEST_RUN_NS)) & (
        starts < middle + _LONGEST_RUN_NS
    )
    if "end" in (rows.dtype.names or ()):
        plausible &= (rows["end"] >= starts) & (rows["end"] < middle + _LONGEST_RUN_NS)
    return plausible


def _in_flight(row: Array) -> InFlight | None:
    if not len(row) or row["start"][0] <= 0:
        return None
    kind = int(row["kind"][0]) or schema.IN_FLIGHT + schema.STEP
    call = schema.CALL_NAMES.get(kind - schema.IN_FLIGHT)
    return None if call is None else InFlight(call, int(row["start"][0]))
