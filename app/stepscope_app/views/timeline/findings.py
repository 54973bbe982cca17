"""The findings lane and the minimap. Every visible occurrence is drawn, at every zoom."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepscope.store.schema import Array, Columns
from stepscope_app.findings.common.model import Finding, occurrence_table
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.plots.filters import is_fault
from stepscope_app.plots.style import SEVERITY_COLOURS
from stepscope_app.views.base import figures
from stepscope_app.views.base.labels import finding_name
from stepscope_app.views.timeline.lane import BOX_SIDES, Lane, coloured

ROW_HEIGHT = 14


def range_boxes(
    viewport: Viewport, ranges: pd.DataFrame, row: Array | float, radius: float
) -> Columns:
    """Returns boxes for ranges of time, which reach `radius` above and below their row."""
    starts = ranges["start"].to_numpy()
    ends = np.fmax(ranges["end"].to_numpy(), starts)
    is_visible = viewport.overlaps(starts, ends)
    rows = np.broadcast_to(row, starts.shape)
    parts = []
    for value in np.unique(rows[is_visible]):
        own = is_visible & (rows == value)
        # Ranges that begin in one column become one box, and none is narrower than a column.
        parts.append(viewport.band(starts[own], ends[own], rows[own] - radius, rows[own] + radius))
    boxes = stacked(parts) or {side: np.zeros(0) for side in BOX_SIDES}
    column_width = viewport.edges[1] - viewport.edges[0]
    boxes["right"] = np.maximum(boxes["right"], boxes["left"] + column_width)
    return boxes


def _finding_boxes(viewport: Viewport, finding: Finding, row: float, radius: float) -> Columns:
    boxes = range_boxes(viewport, occurrence_table(finding), row, radius)
    return coloured(boxes, SEVERITY_COLOURS[finding.severity], finding_name(finding))


class FindingsLane(Lane):
    def build(self) -> None:
        self._boxes = self.add_boxes(0.85, has_tooltip=True)
        self.keys: list[str] = []

    def draw(self, viewport: Viewport) -> None:
        self.keys = list(viewport.findings)
        if self.show(bool(self.keys)):
            findings = list(viewport.findings.values())
            severities = {finding.severity for finding in findings}
            keys = {name: colour for name, colour in SEVERITY_COLOURS.items() if name in severities}
            self.set_heading("Findings", keys)
            figures.label_rows(self.plot, [finding_name(one) for one in findings], ROW_HEIGHT)
            parts = [_finding_boxes(viewport, one, row, 0.3) for row, one in enumerate(findings)]
            figures.fill(self._boxes, stacked(parts))


class Minimap(Lane):
    """A strip with the faults of the whole run, whatever range the other lanes show."""

    height = 16

    def build(self) -> None:
        self._boxes = self.add_boxes(0.8)
        self.plot.y_range.update(start=-1, end=1)
        self.plot.background_fill_alpha = 0.14
        self.plot.grid.visible = False
        self.plot.yaxis.ticker = [0]
        self.plot.yaxis.major_label_overrides = {0: "Whole run"}
        self.heading.visible = False

    def draw(self, viewport: Viewport) -> None:
        self.plot.x_range.update(start=viewport.edges[0], end=viewport.edges[-1])
        faults = filter(is_fault, reversed(viewport.findings.values()))
        parts = [_finding_boxes(viewport, one, 0, 0.55) for one in faults]
        figures.fill(self._boxes, stacked(parts))
