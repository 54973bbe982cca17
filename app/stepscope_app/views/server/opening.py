"""What the page shows while a long run is read for the first time."""

from __future__ import annotations

import panel as pn

from stepscope_app.views.base import widgets
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.view import column

_STYLE = """
progress { height: 8px; margin: 0; box-shadow: none; display: block; }
progress[value]::-webkit-progress-bar { background: var(--ss-line); box-shadow: none; }
progress[value]::-webkit-progress-value { background: var(--ss-accent) !important; }
progress[value]::-moz-progress-bar { background: var(--ss-accent) !important; }
"""


class Opening:
    """The run's name above a progress bar. `heading` is also in the page's HTML."""

    def __init__(self, name: str) -> None:
        note = "A long run is read whole only once. From then on it opens quickly."
        self.heading = tag(".s", tag(".stack", tag("h1", f"Opening {name}"), tag("p.soft", note)))
        self._bar = pn.indicators.Progress(
            value=0, sizing_mode="stretch_width", max_width=640, margin=0, stylesheets=[_STYLE]
        )
        self._task = widgets.text()
        parts = widgets.text(self.heading), self._bar, self._task
        self.layout = column(*parts, styles={"gap": "10px"})

    def show(self, task: str, share: float) -> None:
        self._bar.value = percent = int(100 * share)
        widgets.show(self._task, tag("p", f"{task}: {percent}%", role="status"))
