"""How far a long piece of work has come, for a bar on a terminal or on the page."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from stepscope import words

# Shorter work shows no bar.
DELAY_SECONDS = 1.0
INTERVAL_SECONDS = 0.2

Progress = Callable[[str, float], None]  # takes the task, and the share of it that is done
_listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


def report(task: str, share: float) -> None:
    """Tells this thread's listener, if it has one."""
    if (listener := _listener.get()) is not None:
        listener(task, share)


@contextlib.contextmanager
def reported_to(listener: Progress) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def on_terminal() -> Iterator[None]:
    """Shows what is reported as a bar on stderr, if that is a terminal, and then wipes it."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # By default tqdm leaves a thread behind, and its lock fixes multiprocessing's start method.
        monitor_interval, _lock = 0, threading.RLock()

    def show(task: str, share: float) -> None:
        if not bar.disable:  # as by TQDM_DISABLE
            bar.desc = words.printable(" ".join(task[:70].split()))
            bar.update(share - bar.n)

    with (
        Bar(
            total=1,
            bar_format="{l_bar}{bar}|",
            delay=DELAY_SECONDS,
            mininterval=INTERVAL_SECONDS,
            miniters=0,
            leave=False,
        ) as bar,
        reported_to(show),
    ):
        yield
