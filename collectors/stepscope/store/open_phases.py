"""The phases that a process is in right now, where the monitor and a post-mortem can see them."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from stepscope.store.layout import OPEN_PHASES_FILE
from stepscope.store.mapped import HEADER_BYTES, RecordFile

_SLOTS = 128
_ROW = struct.Struct("<Qq")


class OpenPhases:
    def __init__(self, folder: Path) -> None:
        fields = [("name", "<u8"), ("start", "<i8")]
        self._file = RecordFile(folder / OPEN_PHASES_FILE, list(fields), _ROW.size, _SLOTS)
        # `pop` and `append` are atomic, so threads need no lock.
        self._free = [HEADER_BYTES + slot * _ROW.size for slot in reversed(range(_SLOTS))]

    def enter(self, name: int, start: int) -> int | None:
        """Records an open phase. Returns the slot to `leave`, or None if all are taken."""
        try:
            slot = self._free.pop()
        except IndexError:
            return None
        self._write(slot, name, start)
        return slot

    def leave(self, slot: int) -> None:
        self._write(slot, 0, 0)
        self._free.append(slot)

    def _write(self, slot: int, name: int, start: int) -> None:
        _ROW.pack_into(self._file.buffer, slot, name, start)
        self._file.publish(slot, _ROW.size)


def read_open_phases(folder: Path) -> list[tuple[int, int]]:
    """Returns the start and name id of each open phase, outermost first."""
    try:
        with open(os.path.join(folder, OPEN_PHASES_FILE), "rb", buffering=0) as file:
            data = file.read()[HEADER_BYTES:]
    except OSError:
        return []
    if data == bytes(len(data)):
        return []
    rows = _ROW.iter_unpack(data[: len(data) - len(data) % _ROW.size])
    return sorted((start, name) for name, start in rows if 0 < start < 1 << 62)
