"""A thread that sleeps in the training process, to hand out stacks and notice a lost recording."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from stepscope.probes.process.pause_sampler import PauseSampler
from stepscope.store.layout import STACK_POLL_SECONDS, STACK_REQUEST_FILE
from stepscope.store.mapped import write_atomically

# Each system call of a check takes the GIL from the training thread once more.
POLLS_BETWEEN_CHECKS = 4


class Watchdog:
    """Samples pauses, answers the monitor's requests for stacks, and calls `check_health`."""

    def __init__(
        self, folder: Path, check_health: Callable[[], None], pauses: PauseSampler | None
    ) -> None:
        self._pauses = pauses
        self._request = folder / STACK_REQUEST_FILE
        self._check_health = check_health
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._stopping = threading.Event()
            self._thread = threading.Thread(
                target=self._poll, args=(self._stopping,), name="stepscope", daemon=True
            )
            # No thread can start while Python shuts down or is out of them; recording can go on.
            try:
                self._thread.start()
            except RuntimeError:
                self._thread = None

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            if thread is not threading.current_thread():
                thread.join(0.2)

    def _poll(self, stopping: threading.Event) -> None:
        polls, wakes = itertools.count(1), itertools.count(1)
        interval = self._pauses.interval if self._pauses else STACK_POLL_SECONDS
        while not stopping.wait(interval):
            if self._pauses is not None:  # first, since a system call lets the program go on
                with contextlib.suppress(Exception):
                    self._pauses.sample()
            if next(wakes) % round(STACK_POLL_SECONDS / interval):
                continue
            with contextlib.suppress(Exception):
                if next(polls) % POLLS_BETWEEN_CHECKS == 0:
                    self._check_health()
                if os.path.exists(self._request):
                    answer = _format_stacks().encode(errors="replace")
                    write_atomically(self._request.with_suffix(".answer"), answer)
                    self._request.unlink()


def _format_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # or they would be a cycle, which keeps the program's locals
    return "\n".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n"
        + "".join(traceback.format_stack(frame))
        for ident, frame in sorted(frames.items(), key=lambda item: item[0] != main)
    )
