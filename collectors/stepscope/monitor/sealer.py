"""Seals segments on a thread of its own, so that sampling keeps its beat."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from stepscope.store import sealing
from stepscope.store.layout import Host
from stepscope.store.segments import Segment, list_segments

INTERVAL_SECONDS = 2.0


class Sealer:
    def __init__(
        self, host: Host, writers: Callable[[], dict[Path, tuple[bool, set[int]]]]
    ) -> None:
        """`writers` gives, for each folder, whether its writer has ended and its closed sources."""
        self._host = host
        self._writers = writers
        self._done: set[Path] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        if sealing.can_seal():
            self._thread.start()

    def finish(self, seconds: float) -> None:
        """One last round. What it does not reach in time stays live, and reads the same."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        while not self._stopping.wait(INTERVAL_SECONDS):
            self._seal_round()
        self._seal_round()

    def _seal_round(self) -> None:
        for folder, (has_ended, closed_sources) in self._writers().items():
            if folder in self._done:
                continue
            with contextlib.suppress(OSError):  # A full disk: the live segments stay as they are.
                segments = list_segments(folder)
                newest = {segment.key[:2]: segment.sequence for segment in segments}
                for segment in segments:
                    is_full = segment.sequence < newest[segment.key[:2]]
                    if is_full or has_ended or segment.source in closed_sources:
                        self._seal(segment, has_ended)
                if has_ended:
                    self._done.add(folder)

    def _seal(self, segment: Segment, has_ended: bool) -> None:
        is_due = segment.checksum is None and segment.path not in self._done
        if (
            is_due
            and sealing.seal(segment, self._host.clock_offset, has_ended)
            and segment.path.exists()
        ):
            self._done.add(segment.path)
