"""The console, searchable, and tied to the timeline both ways."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepscope import words
from stepscope_app.data import event_tables
from stepscope_app.data.contents import Has
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column

SHOWN_LINES = 300
NO_CONSOLE = (
    "No console lines were captured. `stepscope run` captures them, and so does"
    " start(console=True)."
)


class Logs(View):
    follows = ("version", "finding", "occurrence", "moment")

    def build(self) -> Any:
        self._query = ""
        search = Surface(search=self._search)
        field = tag(
            "input",
            type="search",
            placeholder="Search the console, then Enter",
            data_action="search",
            aria_label="Search the console",
        )
        search.display(tag(".pad", field))
        self._lines = Surface(moment=lambda moment: self.selection.reveal(float(moment)))
        return column(search, self._lines)

    def draw(self) -> None:
        lines = event_tables.console(self.data)
        if lines.empty:
            note = NO_CONSOLE if self.data.has(Has.RESOURCES) else "No console log was imported."
            self._lines.display(markup.empty(note))
            return
        if self._query:
            lines = lines[lines["text"].str.contains(self._query, case=False, regex=False)]
        moment = self.selection.inspected_moment
        nearest = max(0, int(np.searchsorted(lines["time"], moment + 1e-6)) - 1)
        first = max(0, min(nearest - SHOWN_LINES // 2, len(lines) - SHOWN_LINES))
        shown = lines.iloc[first : first + SHOWN_LINES]
        rows = [
            tag(
                "tr.chosen" if position == nearest else "tr",
                tag("td", markup.age(self.data, line.time)),
                tag("td", line.text),
                data_action="moment",
                data_value=line.time,
                data_centre=position == nearest,
            )
            for position, line in enumerate(shown.itertuples(), first)
        ]
        count = words.count(len(lines), "matching line" if self._query else "line")
        if len(rows) < len(lines):
            count += f"; the {len(rows)} around the inspected moment are shown"
        self._lines.display(markup.table([], rows, "log"), tag("p.pad.soft", f"{count}."))

    def _search(self, query: str) -> None:
        self._query = query
        self.redraw()
