"""A preallocated `.npy` file that is written in place."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import struct
import time
import weakref
from pathlib import Path

from stepscope import system
from stepscope.store.schema import Array, Fields

# Fixed, so that the rows can still be found when a header is damaged.
HEADER_BYTES = 512

_BINARY = getattr(os, "O_BINARY", 0)
_MAX_REPLACE_RETRIES = 20


def npy_header(fields: Fields, rows: int) -> bytes:
    text = repr({"descr": fields, "fortran_order": False, "shape": (rows,)}).encode()
    length = HEADER_BYTES - 10
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", length) + text.ljust(length - 1) + b"\n"


@functools.lru_cache(maxsize=16)
def can_map(folder: Path) -> bool:
    """Whether files in this folder may be memory-mapped."""
    # On a network mount a mapped write can kill the process, and others may not see it.
    return not system.is_network_mount(folder)


class RecordFile:
    """A file whose bytes are in `buffer`. Where it is not `mapped`, `publish` writes changes."""

    def __init__(self, path: Path, fields: Fields, row_bytes: int, rows: int) -> None:
        self._fields = fields
        size = HEADER_BYTES + rows * row_bytes
        self.mapped = can_map(path.parent)
        # A kill must not leave half a file under its name. Windows cannot rename an open one.
        partial = path if os.name == "nt" else path.with_name(f".{path.name}.tmp")
        self._descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
        try:
            system.preallocate(self._descriptor, size, self.mapped)
            self.buffer = mmap.mmap(self._descriptor if self.mapped else -1, size)
            self.buffer[:HEADER_BYTES] = npy_header(fields, rows)
            self.publish(0, HEADER_BYTES)
            if partial != path:
                os.rename(partial, path)
        except BaseException:
            os.close(self._descriptor)
            partial.unlink(missing_ok=True)
            raise
        if self.mapped:
            os.close(self._descriptor)
        else:
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    @functools.cached_property
    def rows(self) -> Array:
        import numpy as np

        return np.frombuffer(self.buffer, np.dtype(self._fields), offset=HEADER_BYTES)

    def publish(self, offset: int, size: int) -> None:
        if not self.mapped:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            os.write(self._descriptor, self.buffer[offset : offset + size])

    def release_pages(self, offset: int) -> None:
        """Takes what lies before `offset` out of this process's RSS. The file keeps it."""
        if self.mapped and system.LINUX and offset >= mmap.PAGESIZE:
            self.buffer.madvise(mmap.MADV_DONTNEED, 0, offset - offset % mmap.PAGESIZE)


def write_atomically(path: Path, data: bytes, durable: bool = False) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def _replace(source: Path, target: Path) -> None:
    """Renames a file over another. Windows refuses that for as long as a reader has it open."""
    for _ in range(_MAX_REPLACE_RETRIES if os.name == "nt" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.005)
    return os.replace(source, target)
