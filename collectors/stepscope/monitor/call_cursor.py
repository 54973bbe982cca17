"""Tells at small cost what an env is waiting for right now, from the end of its live segment."""

from __future__ import annotations

import contextlib
import io
import struct
from typing import NamedTuple

from stepscope.store import schema
from stepscope.store.mapped import HEADER_BYTES
from stepscope.store.schema import CALL_BYTES
from stepscope.store.segments import Segment

# Each read is a system call, and this many rows cost no more than one.
ROWS_PER_READ = 256
_WRITTEN_KINDS = bytes(range(schema.EMPTY + 1, schema.ANCHOR + 1))
_read_times = struct.Struct("<qq").unpack_from


class Wait(NamedTuple):
    """A call that is in flight, or the gap after the last one."""

    since: int
    is_call: bool
    usual: int  # how long the call or the gap before it took; 0 if unknown


class CallCursor:
    """Follows the end of one source's calls, from segment to segment."""

    def __init__(self, segment: Segment, first_row: int) -> None:
        self._segment, self._sequence = segment, segment.sequence
        self._row = first_row  # All rows before it are written.

    def wait(self) -> Wait | None:
        """Returns None before the first call, and once the source is closed."""
        with contextlib.suppress(OSError, IndexError):
            while True:
                name = f"calls-{self._segment.source:x}-{self._sequence:06d}.npy"
                # It is not kept open: Windows could not remove it, once it is sealed.
                with open(f"{self._segment.path.parent}/{name}", "rb", buffering=0) as file:
                    rows = self._read_to_end(file)
                if rows[3 * CALL_BYTES - 1] != schema.CLOSED:
                    return _wait_in(rows)
                self._sequence, self._row = self._sequence + 1, 0
        return None

    def _read_to_end(self, file: io.FileIO) -> bytes:
        """Returns the last two rows that are written, or zeros, and the one after them."""
        leap = ROWS_PER_READ
        while True:
            first = max(0, self._row - 2)
            file.seek(HEADER_BYTES + first * CALL_BYTES)
            rows = file.read(ROWS_PER_READ * CALL_BYTES)
            kinds = rows[CALL_BYTES - 1 :: CALL_BYTES]
            written = len(kinds) - len(kinds.lstrip(_WRITTEN_KINDS))
            self._row = first + written
            if written < ROWS_PER_READ:
                return (bytes(2 * CALL_BYTES) + rows)[written * CALL_BYTES :][: 3 * CALL_BYTES]
            while leap >= ROWS_PER_READ:
                file.seek(HEADER_BYTES + (self._row + leap) * CALL_BYTES - 1)
                is_written = (file.read(1) or b"\0") in _WRITTEN_KINDS
                self._row += leap if is_written else 0
                leap = leap * 2 if is_written else leap // 4


def _wait_in(rows: bytes) -> Wait | None:
    (_, earlier_end), (start, end), (begun, _) = (
        _read_times(rows, row * CALL_BYTES) for row in range(3)
    )
    if begun:
        return Wait(begun, True, end - start)
    return Wait(end, False, start - earlier_end if earlier_end else 0) if end else None
