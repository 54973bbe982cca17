"""The lane of events (console lines, marks, forks and so on), and those of logged values."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from stepscope import words
from stepscope_app.colours import BLUE, GREEN, GREY, ORANGE, PINK, VERMILION
from stepscope_app.data import event_tables
from stepscope_app.plots import style
from stepscope_app.plots.binning.metrics import metric_line
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.lane import Lane, fill_lines

ROW_HEIGHT = 13
_ROWS = {
    "console": (("console",), GREY),
    "marks": (("mark",), BLUE),
    "forks": (("fork",), PINK),
    "gc": (("gc",), GREY),
    "envs": (("env_opened", "env_closed"), GREEN),
    "errors": (("exception", "xid"), VERMILION),
    "ends": (("process_end",), ORANGE),
}
_WORDS = {
    "fork": "fork",
    "gc": "garbage collection",
    "env_opened": "opened",
    "env_closed": "closed",
}


class EventsLane(Lane):
    def build(self) -> None:
        self._ticks = figures.source("x", "y", "colour", "text")
        options = {"marker": "dash", "angle": np.pi / 2, "size": 9, "line_width": 2}
        ticks = self.plot.scatter("x", "y", source=self._ticks, color="colour", **options)
        figures.add_tooltip(self.plot, ticks)

    def draw(self, viewport: Viewport) -> None:
        events, console = event_tables.events(viewport.data), event_tables.console(viewport.data)
        rows = {
            name: console if name == "console" else events[events["kind"].isin(kinds)]
            for name, (kinds, _) in _ROWS.items()
        }
        rows = {name: found for name, found in rows.items() if len(found)}
        if self.show(bool(rows)):
            self.set_heading("Events")
            figures.label_rows(self.plot, list(rows), ROW_HEIGHT)
            parts = [
                _ticks(viewport, found, row, _ROWS[name][1])
                for row, (name, found) in enumerate(rows.items())
            ]
            figures.fill(self._ticks, stacked(parts))


def _ticks(viewport: Viewport, events: pd.DataFrame, row: int, colour: str) -> dict[str, Any]:
    """Returns a tick for each column that has events, with the first one's text and their count."""
    start, end = np.searchsorted(events["time"], [viewport.start, viewport.end + 1e-6])
    events = events.iloc[start:end]
    columns = viewport.column_of(events["time"].to_numpy())
    _, first, counts = np.unique(columns, return_index=True, return_counts=True)
    shown = events.iloc[first]
    kinds = shown["kind"] if "kind" in shown else [""] * len(shown)
    texts = [
        f"{_WORDS.get(kind, '')} {text[:200]}".strip()
        + (f" (and {count - 1:,} more)" if count > 1 else "")
        for kind, text, count in zip(kinds, shown["text"], counts, strict=True)
    ]
    return {
        "x": viewport.axis.x(shown["time"].to_numpy()),
        "y": np.full(len(shown), row),
        "colour": np.full(len(shown), colour),
        "text": np.array(texts, object),
    }


class ScalarLane(Lane):
    height = 52

    def __init__(self, x_range: Any, name: str) -> None:
        self._name = name
        super().__init__(x_range)

    def build(self) -> None:
        self._line = self.add_lines()
        self._dots = figures.source("x", "y", "text")
        dots = self.plot.scatter("x", "y", source=self._dots, size=3, color=BLUE)
        figures.add_tooltip(self.plot, dots)
        self.plot.yaxis.formatter = style.formatter("number")
        self.set_heading(self._name, note="logged")

    def draw(self, viewport: Viewport) -> None:
        xs, ys = metric_line(viewport, self._name)
        fill_lines(self._line, {self._name: (xs, ys)}, {self._name: BLUE})
        few = {"x": xs, "y": ys, "text": [words.number(y) for y in ys]} if len(xs) <= 200 else {}
        figures.fill(self._dots, few)
        ys = ys[~np.isnan(ys)]
        if len(ys):
            margin = 0.12 * (np.ptp(ys) or abs(ys[0]) or 1)
            self.plot.y_range.update(start=ys.min() - margin, end=ys.max() + margin)
