"""The findings lane. Every visible occurrence is drawn, at every zoom."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepscope.store.schema import Array, Columns
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.plots.style import SEVERITY_COLOURS
from stepscope_app.views.base.labels import finding_name
from stepscope_app.views.timeline.lane import BOX_SIDES, Boxes, Drawing, Lane, title_for
from stepscope_app.views.timeline.scale import Scale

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


class FindingsLane(Lane):
    """A row for each finding. `keys` has their keys, from the top down."""

    def __init__(self) -> None:
        self.keys: list[str] = []

    def draw(self, viewport: Viewport) -> Drawing | None:
        names: list[str] = []
        self.keys, boxes = [], []
        for key, finding in viewport.findings.items():
            own = viewport.occurrences(finding)
            if len(own) or occurrence_table(finding).empty:
                sides, name = range_boxes(viewport, own, len(names), 0.3), finding_name(finding)
                boxes.append(Boxes(sides, SEVERITY_COLOURS[finding.severity], 0.85, name))
                self.keys.append(key)
                names.append(name)
        if not viewport.findings:
            return None
        severities = {viewport.findings[key].severity for key in self.keys}
        legend = {name: colour for name, colour in SEVERITY_COLOURS.items() if name in severities}
        left_out = len(viewport.findings) - len(names)
        note = f"{left_out:,} in other streams only" if left_out else ""
        title, height = title_for("Findings", viewport), ROW_HEIGHT * len(names)
        return Drawing(title, height, Scale.rows(names), legend, note, boxes=boxes)
