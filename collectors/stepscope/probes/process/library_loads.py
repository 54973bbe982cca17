"""Notes native libraries as they are loaded: one that clashes can crash the process at once."""

from __future__ import annotations

import _imp
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from stepscope.monitor.samplers.libraries import loaded_libraries
from stepscope.store.events import EventLog
from stepscope.system import now

# After this much looking, it is left to the monitor, which may be too late for a crash.
BUDGET_NS = 250_000_000

_log: LibraryLog | None = None
_hooks_installed = False


class LibraryLog:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._pid = os.getpid()
        self._known: list[str] = []
        self._spent = 0

    def look(self) -> None:
        if self._spent < BUDGET_NS and os.getpid() == self._pid:
            start = now()
            paths = loaded_libraries(self._pid)
            if paths != self._known:
                self._known = paths
                self._events.write("libraries", pid=self._pid, paths=paths)
            self._spent += now() - start


def note_libraries(events: EventLog) -> None:
    """Now and at each later load. Called at the first reset, when most imports are done."""
    global _log, _hooks_installed
    _log = LibraryLog(events)
    _log.look()
    if not _hooks_installed:
        _hooks_installed = True
        _imp.create_dynamic = _then_looking(_imp.create_dynamic)
        ctypes: Any = sys.modules.get("ctypes")
        if hasattr(ctypes, "_dlopen"):
            ctypes._dlopen = _then_looking(ctypes._dlopen)


def stop_noting() -> None:
    global _log
    _log = None


def _then_looking(load: Callable[..., Any]) -> Any:
    @functools.wraps(load)
    def load_and_look(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        if _log is not None:
            with contextlib.suppress(Exception):
                _log.look()
        return loaded

    return load_and_look
