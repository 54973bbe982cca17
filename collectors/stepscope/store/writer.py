"""Appends rows to a chain of live segments."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

from stepscope import system
from stepscope.interruptions import tolerating
from stepscope.store import room, schema
from stepscope.store.mapped import HEADER_BYTES, RecordFile

# Segments start small, since many streams are short, and grow, so that long runs have few files.
FIRST_SEGMENT_BYTES = 16 << 10
GROWTH = 8
MAX_SEGMENT_BYTES = 4 << 20
# Written pages leave the RSS this often, so that the recorder never looks like a leak.
WINDOW_BYTES = 256 << 10
_MADV_POPULATE_WRITE = 23  # since Linux 5.14


def new_source() -> int:
    """Returns an id for one writer's rows. It avoids `random`, whose state is the user's."""
    return (int.from_bytes(os.urandom(5), "big") | 1 << 40) << schema.MEMBER_BITS


class SegmentWriter:
    """Writes rows at `offset` in `buffer`. One that starts before `limit` needs no `reserve`."""

    __slots__ = (
        "_end", "_file", "_folder", "_pack", "_sequence", "_size", "_table", "buffer", "limit",
        "mapped", "offset", "row_bytes", "source", "words",
    )  # fmt: skip

    def __init__(self, folder: Path, table: str, source: int | None = None) -> None:
        self._folder = folder
        self._table = table
        self._pack = schema.ROWS[table].pack_into
        self._sequence = 0
        self._size = FIRST_SEGMENT_BYTES
        self._file: RecordFile | None = None
        self.source = new_source() if source is None else source
        self.row_bytes = schema.ROWS[table].size
        self.offset = self.limit = self._end = 0
        self.mapped = False
        self.words: memoryview

    def append(self, *values: object) -> None:
        offset = self.offset
        if offset >= self.limit:
            offset = self.reserve()
        self._pack(self.buffer, offset, *values)
        self.offset = offset + self.row_bytes
        if not self.mapped:
            self.publish(offset, self.row_bytes)

    def extend(self, rows: bytes) -> None:
        """Appends rows that are already packed."""
        offset, size = self.offset, len(rows)
        if offset + size > self.limit:
            offset = self.reserve(size // self.row_bytes)
        self.buffer[offset : offset + size] = rows
        self.offset = offset + size
        if not self.mapped:
            self.publish(offset, size)

    def reserve(self, count: int = 1) -> int:
        """Makes room for `count` rows in one segment, and returns the offset of the first."""
        needed = count * self.row_bytes
        if self.offset + needed > self.limit:
            if self._file is None or self.offset + needed > self._end:
                self._open_next(needed)
            else:
                self._file.release_pages(self.offset)
            window = WINDOW_BYTES - WINDOW_BYTES % self.row_bytes
            self.limit = min(self._end, self.offset + max(needed, window))
            self._fault_in_window()
        return self.offset

    def next_rows(self, count: int) -> schema.Array:
        """Returns the next rows as an array, to be filled (`kind` last) and then committed."""
        first = (self.reserve(count) - HEADER_BYTES) // self.row_bytes
        assert self._file is not None
        return self._file.rows[first : first + count]

    def commit(self, count: int) -> None:
        self.publish(self.offset, count * self.row_bytes)
        self.offset += count * self.row_bytes

    def publish(self, offset: int, size: int) -> None:
        if self._file is not None:
            self._file.publish(offset, size)

    def close(self) -> None:
        """Marks the segment as complete, so that it can be sealed. A later row starts another."""
        if self._file is not None:
            self.buffer[self.offset + self.row_bytes - 1] = schema.CLOSED
            self.publish(self.offset, self.row_bytes)
            self._file = None
            self.offset = self.limit = self._end = 0
            del self.buffer, self.words

    def _fault_in_window(self) -> None:
        """Faults in the window's pages in one call, several times cheaper than one by one."""
        if self.mapped and system.LINUX:
            first = self.offset - self.offset % mmap.PAGESIZE
            with tolerating(OSError):
                self.buffer.madvise(_MADV_POPULATE_WRITE, first, self.limit - first)

    def _open_next(self, needed: int) -> None:
        last_end = None
        if self._table == "calls" and self.offset > HEADER_BYTES:
            last_end = self.words[(self.offset - self.row_bytes) // 8 + 1]
        # Actions that have no room go into memory that is used again, and the steps go on.
        data = room.ACTIONS if self._table == "tape" else room.ROWS
        least = max(FIRST_SEGMENT_BYTES, 2 * needed)
        size = room.grant(self._folder, data, max(self._size, least), least)
        if not size and data is room.ROWS:
            raise room.NoRoomError
        # Two rows more, for the anchor and the closing mark.
        rows = (size or max(least, WINDOW_BYTES)) // self.row_bytes + 2
        path = self._folder / f"{self._table}-{self.source:x}-{self._sequence:06d}.npy"
        file = RecordFile(path if size else None, schema.FIELDS[self._table], self.row_bytes, rows)
        words = memoryview(file.buffer).cast("q")
        self._size = min(self._size * GROWTH, MAX_SEGMENT_BYTES)
        self.close()
        # No call comes between these, so no signal's handler can leave them half done.
        self._file, self.buffer, self.mapped, self.words = file, file.buffer, file.mapped, words
        self._sequence += 1
        self.offset = HEADER_BYTES
        self.limit = self._end = HEADER_BYTES + (rows - 1) * self.row_bytes
        if last_end is not None:
            self.append(last_end - 1, last_end, 0.0, 0, 0, 0, 0, 0, False, False, schema.ANCHOR)
