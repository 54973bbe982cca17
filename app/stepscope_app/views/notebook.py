"""Views inline in a notebook, with nothing from the internet."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time
from typing import Any

import panel as pn

from stepscope.errors import StepscopeError, UsageError
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base.markup import STYLE
from stepscope_app.views.base.selection import Selection
from stepscope_app.views.base.view import CARD, View, column
from stepscope_app.views.dashboard import TABS, Dashboard
from stepscope_app.views.panels.findings_list import FindingsList, Verdict
from stepscope_app.views.panels.inspector import Inspector
from stepscope_app.views.timeline.timeline import Timeline

VIEWS: dict[str, type[View]] = {
    "dashboard": Dashboard,
    "findings": FindingsList,
    "timeline": Timeline,
    "inspector": Inspector,
    **{name: view for name, (_, view) in TABS.items()},
}
REFRESH_SECONDS = 1.0
# The kernel may be training too, so updates take at most a tenth of its time.
BACKOFF_FACTOR = 9
# Python's exit waits this long for an update that is under way.
EXIT_WAIT_SECONDS = 10.0


def new_selection(data: RunData) -> Selection:
    """Returns a selection for all views of a Run to share. It follows a live run by itself."""
    if "ipykernel" in sys.modules and not pn.extension._loaded:
        pn.extension(inline=True)
    selection = Selection(data)
    selection.refresh()
    if selection.is_live:
        # A thread, because the kernel's event loop stands still while a cell runs.
        _Follower(selection).start()
    return selection


def notebook_view(selection: Selection, name: str) -> Any:
    """Returns one of the VIEWS as a Panel layout that carries its own style."""
    if name not in VIEWS:
        raise UsageError(f"There is no view {name!r}. Choose from: {', '.join(VIEWS)}.")
    parts = [VIEWS[name](selection).layout]
    if name == "findings":
        parts.insert(0, Verdict(selection).layout)
    styles = CARD if name in TABS else {"border-radius": "8px"}
    return column(*parts, css_classes=["stepscope-notebook"], stylesheets=[STYLE], styles=styles)


class _Follower(threading.Thread):
    """Refreshes a live run's selection until the run ends or Python exits."""

    def __init__(self, selection: Selection) -> None:
        super().__init__(name="stepscope-view", daemon=True)
        self._selection = selection
        self._is_stopping = threading.Event()
        # A thread that is in native code as Python exits can abort the process.
        atexit.register(self._stop_following)

    def run(self) -> None:
        interval = REFRESH_SECONDS
        with contextlib.suppress(StepscopeError):  # The run was deleted.
            while not (self._selection.is_settled or self._is_stopping.wait(interval)):
                began = time.thread_time()
                self._selection.refresh()
                interval = max(REFRESH_SECONDS, BACKOFF_FACTOR * (time.thread_time() - began))
        if not self._is_stopping.is_set():
            atexit.unregister(self._stop_following)

    def _stop_following(self) -> None:
        self._is_stopping.set()
        self.join(EXIT_WAIT_SECONDS)
