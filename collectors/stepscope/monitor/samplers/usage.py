"""Reads what one process uses. On Linux that comes from /proc, at a fraction of psutil's cost."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
from typing import NamedTuple

import psutil

from stepscope import system

# A file stays open only if its number is below this, so a large run cannot use up the descriptors.
_MAX_KEPT_DESCRIPTOR = 200
_MAX_FILE_BYTES = 2048


class Times(NamedTuple):
    cpu: float  # seconds
    run_queue: float  # seconds that the main thread could have run, had a core been free
    threads: int


class Usage:
    """Reads through psutil. Raises `psutil.Error` or `OSError` for a gone or forbidden process."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        # As of the last `resident_bytes`: a figure that changes with each mapped file, if known.
        self.mapped_pages: int | None = None

    def resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def times(self) -> Times:
        with self._process.oneshot():
            times = self._process.cpu_times()
            return Times(times.user + times.system, math.nan, self._process.num_threads())

    def descriptors(self) -> int:
        return int(getattr(self._process, "num_fds" if psutil.POSIX else "num_handles")())

    def close(self) -> None:
        pass


class LinuxUsage(Usage):
    def __init__(self, process: psutil.Process) -> None:
        super().__init__(process)
        self._folder = f"/proc/{process.pid}/"
        self._kept: dict[str, int] = {}
        self._ticks_per_second = os.sysconf("SC_CLK_TCK")

    def resident_bytes(self) -> int:
        size, resident, _, _, _, data, _ = self._read("statm").split()
        self.mapped_pages = int(size) - int(data)
        return int(resident) * mmap.PAGESIZE

    def times(self) -> Times:
        stat = system.ProcStat.parse(self._read("stat"))
        run_queue = math.nan
        with contextlib.suppress(OSError, IndexError, ValueError):
            run_queue = int(self._read("schedstat").split()[1]) / 1e9
        return Times(stat.cpu_ticks / self._ticks_per_second, run_queue, stat.threads)

    def descriptors(self) -> int:
        # Since Linux 6.2 the folder's size is the count.
        folder = self._folder + "fd"
        return os.stat(folder).st_size or len(os.listdir(folder))

    def close(self) -> None:
        while self._kept:
            os.close(self._kept.popitem()[1])

    def _read(self, name: str) -> bytes:
        descriptor = self._kept.get(name)
        if descriptor is None:
            descriptor = os.open(self._folder + name, os.O_RDONLY)
            if descriptor < _MAX_KEPT_DESCRIPTOR:
                self._kept[name] = descriptor
        try:
            data = os.pread(descriptor, _MAX_FILE_BYTES, 0)
        finally:
            if name not in self._kept:
                os.close(descriptor)
        if not data:
            raise ProcessLookupError(self._folder)
        return data


def usage_of(process: psutil.Process) -> Usage:
    return LinuxUsage(process) if system.LINUX else Usage(process)
