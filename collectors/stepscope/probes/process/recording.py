"""`stepscope.start` and `stepscope.finish`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from stepscope import settings
from stepscope.errors import UsageError
from stepscope.monitor.alerts.launch import split_urls
from stepscope.probes.process import session
from stepscope.probes.process.attachment import Attachment
from stepscope.store.layout import PathLike


class Recording:
    """What `start` returns. As a context manager, it finishes the run."""

    def __init__(self, attachment: Attachment | None) -> None:
        self._attachment = attachment
        self.path: Path | None = attachment.recorder.run if attachment else None
        self.id: str | None = self.path.name if self.path else None

    def __repr__(self) -> str:
        return f"<stepscope recording {self.path or 'off'}>"

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if session.is_current(self._attachment):
            session.finish(error)


def start(
    name: str | None = None,
    store: PathLike | None = None,
    config: object = None,
    *,
    console: bool = False,
    pids: Iterable[int] = (),
    stall_seconds: float | None = None,
    trace_memory: bool = False,
    notify: str | Iterable[str] | None = None,
) -> Recording:
    """Start a run, and finish the one before. In a child of a recording process, join that run.

    `console` captures stdout and stderr. `pids` are processes outside the program's own tree to
    sample, such as a simulator's server. `stall_seconds` replaces the learnt stall threshold.
    `trace_memory` names the lines that leak, and slows the program. `notify` are Apprise URLs,
    to which warnings and errors are sent.
    """
    if name is not None and not isinstance(name, str):
        raise UsageError(f"A run's name is text, not {type(name).__name__}. Pass name='...'.")
    if store is not None and not isinstance(store, (str, os.PathLike)):
        raise UsageError(f"store must be a folder's path or a URL, not {type(store).__name__}.")
    if stall_seconds is not None and not (
        isinstance(stall_seconds, (int, float)) and stall_seconds > 0
    ):
        raise UsageError(f"stall_seconds must be a positive number, not {stall_seconds!r}.")
    try:
        extra_pids = [int(pid) for pid in ([pids] if isinstance(pids, (int, str)) else pids)]
    except (TypeError, ValueError):
        raise UsageError(f"pids must be a list of process ids, not {pids!r}.") from None
    urls = split_urls(notify or ())
    if settings.flag(settings.DISABLE):
        return Recording(None)
    options = console, extra_pids, stall_seconds, trace_memory, urls
    return Recording(session.start(name, store, config, *options))


def finish() -> None:
    """End the run now. Without this call, it ends with the process."""
    session.finish()
