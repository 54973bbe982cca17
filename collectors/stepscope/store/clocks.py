"""Aligns hosts by the one clock that all of them can read: that which stamps the store's files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stepscope import system

SECOND = 1_000_000_000
# Readers hold Unix times as floats, which are no finer than this.
ROUNDING_SECONDS = 5e-7
# File times come from a clock that only moves at each tick of the kernel.
_TICK = 10_000_000
# Other network file systems let the writer's clock stamp a file, which then tells nothing.
_STAMPED_BY_SERVER = ("nfs", "cifs", "smb")


class Bracket(NamedTuple):
    """Bounds on what must be added to one clock to get another, in nanoseconds.

    They cross when the clocks have drifted by more than they were apart.
    """

    low: int
    high: int

    @classmethod
    def read(cls, value: object) -> Bracket | None:
        if isinstance(value, list) and list(map(type, value)) == [int, int]:
            return cls(*value) if max(map(abs, value)) < 1 << 60 else None
        return None

    def narrowed(self, other: Bracket) -> Bracket:
        return Bracket(max(self.low, other.low), min(self.high, other.high))

    def to(self, other: Bracket) -> Bracket:
        """From this host's clock to another's, given the bounds of both against the store."""
        return Bracket(min(self) - max(other), max(self) - min(other))

    @property
    def correction(self) -> int:
        """None is made where the clocks may well agree: it would only add the error of this."""
        return 0 if min(self) <= 0 <= max(self) else sum(self) // 2

    def error_after(self, correction: int) -> int:
        return max(abs(bound - correction) for bound in self)


def measure(
    write: Callable[[], object], stamp: Callable[[], int | None], offset: int
) -> Bracket | None:
    """A file is stamped between the start and the end of its writing. `offset` is the host's."""
    before = system.now() + offset
    write()
    after = system.now() + offset
    stamped = stamp()
    if stamped is None:
        return None
    return Bracket(stamped - after, stamped + (_TICK if stamped % SECOND else SECOND) - before)


def measure_folder(folder: Path, offset: int) -> Bracket | None:
    probe = folder / f".clock-{os.getpid()}-{time.time_ns():x}"
    try:
        return measure(lambda: probe.write_bytes(b""), lambda: stamp_of(probe), offset)
    finally:
        probe.unlink(missing_ok=True)


def stamp_of(path: Path) -> int | None:
    kind = system.network_filesystem(path)
    return path.stat().st_mtime_ns if not kind or kind.startswith(_STAMPED_BY_SERVER) else None
