"""All views of one run, laid out together."""

from __future__ import annotations

from typing import Any

import panel as pn
import param

from stepscope_app.data.contents import Has
from stepscope_app.views.base import markup
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import CARD, View, column
from stepscope_app.views.panels.about import About
from stepscope_app.views.panels.associations import Associations
from stepscope_app.views.panels.compare import Compare
from stepscope_app.views.panels.episode_map import EpisodeMap
from stepscope_app.views.panels.findings_list import FindingsList, Verdict
from stepscope_app.views.panels.inspector import Inspector
from stepscope_app.views.panels.latencies import Latencies
from stepscope_app.views.panels.logs import Logs
from stepscope_app.views.panels.processes import Processes
from stepscope_app.views.panels.runs_table import RunsTable
from stepscope_app.views.timeline.timeline import Timeline

TABS: dict[str, tuple[str, type[View]]] = {
    "episodes": ("Episode map", EpisodeMap),
    "associations": ("Affected against healthy", Associations),
    "latency": ("Latency", Latencies),
    "processes": ("Processes", Processes),
    "logs": ("Logs", Logs),
    "runs": ("All runs", RunsTable),
    "compare": ("Compare runs", Compare),
    "about": ("About", About),
}
FINDINGS_WIDTH = 320
_STICKY = {
    "position": "sticky",
    "top": "10px",
    "max-height": "calc(100vh - 20px)",
    "overflow-y": "auto",
}


class Details(View):
    """The tabs below the timeline. Only the open one is built, so the others cost nothing."""

    follows = ()
    tab = param.String("episodes")

    def build(self) -> Any:
        if not self.data.has(Has.STEPS) and self.data.episodes().empty:
            self.tab = "logs" if self.data.record.console() else "latency"
        self._tabs = Surface(tab=self.open)
        self._open: View | None = None
        self._body = column(min_height=400)
        self.param.watch(self.redraw, "tab")
        return column(self._tabs, self._body, styles=CARD)

    def open(self, tab: str) -> None:
        if tab in TABS:
            self.tab = tab

    def draw(self) -> None:
        titles = {key: title for key, (title, _) in TABS.items()}
        self._tabs.display(markup.choices("tab", titles, self.tab, "tabs"))
        if self._open is not None:
            self._open.close()
        self._open = TABS[self.tab][1](self.selection)
        self._body.objects = [self._open.layout]


class Dashboard(View):
    """The verdict above the list of findings, the inspector, the timeline and the tabs."""

    follows = ()

    def build(self) -> Any:
        selection = self.selection
        self.details = Details(selection)
        listing = FindingsList(selection).layout
        left = column(listing, sizing_mode=None, width=FINDINGS_WIDTH, styles=_STICKY)
        spaced = {"gap": "10px", "min-width": "0"}
        views = Inspector(selection), Timeline(selection), self.details
        right = column(*(view.layout for view in views), styles=spaced)
        body = pn.Row(left, right, sizing_mode="stretch_width", styles=spaced)
        body.margin = (0, 16, 16, 16)
        return column(Verdict(selection).layout, body)

    def draw(self) -> None:
        """Each part draws itself."""
