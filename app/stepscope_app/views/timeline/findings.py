"""Findings as a layer of their own: every occurrence in sight is drawn, at every zoom."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepscope.store.schema import Array, Columns
from stepscope_app.findings.common.model import INFO, Finding, occurrence_table
from stepscope_app.views.base import figures
from stepscope_app.views.base.cards import finding_name
from stepscope_app.views.timeline.lane import Lane, Scene, coloured, stacked

ROW_HEIGHT = 14


def marks(
    scene: Scene, occurrences: pd.DataFrame, row: Array | float, half_height: float
) -> Columns:
    """Occurrences that begin in one column become one box, and none is narrower than a column."""
    starts = occurrences["start"].to_numpy()
    ends = np.fmax(occurrences["end"].to_numpy(), starts)
    seen = (ends >= scene.start) & (starts <= scene.end)
    rows = np.broadcast_to(row, starts.shape)
    parts = []
    for value in np.unique(rows[seen]):
        own = seen & (rows == value)
        parts.append(
            scene.band(starts[own], ends[own], rows[own] - half_height, rows[own] + half_height)
        )
    boxes = stacked(parts) or {name: np.zeros(0) for name in ("left", "right", "bottom", "top")}
    boxes["right"] = np.maximum(boxes["right"], boxes["left"] + scene.edges[1] - scene.edges[0])
    return boxes


def finding_marks(scene: Scene, finding: Finding, row: float, half_height: float) -> Columns:
    boxes = coloured(
        marks(scene, occurrence_table(finding), row, half_height),
        figures.SEVERITY_COLOURS[finding.severity],
    )
    return {**boxes, "text": np.full(len(boxes["left"]), finding_name(finding), object)}


class FindingsLane(Lane):
    def build(self) -> None:
        self._boxes = self.add_boxes(0.85, has_tooltip=True)
        self.keys: list[str] = []

    def draw(self, scene: Scene) -> None:
        self.keys = list(scene.findings)
        if self.show(bool(self.keys)):
            findings = list(scene.findings.values())
            severities = {finding.severity for finding in findings}
            self.set_heading(
                "Findings",
                {
                    name: colour
                    for name, colour in figures.SEVERITY_COLOURS.items()
                    if name in severities
                },
            )
            figures.label_rows(self.plot, [finding_name(one) for one in findings], ROW_HEIGHT)
            parts = [finding_marks(scene, one, row, 0.3) for row, one in enumerate(findings)]
            figures.fill(self._boxes, stacked(parts))


class Minimap(Lane):
    """The whole run, whatever the other lanes show."""

    height = 16

    def build(self) -> None:
        self._boxes = self.add_boxes(0.8)
        self.plot.y_range.update(start=-1, end=1)
        self.plot.background_fill_alpha = 0.14
        self.plot.grid.visible = False
        self.plot.yaxis.ticker = [0]
        self.plot.yaxis.major_label_overrides = {0: "Whole run"}
        self.heading.visible = False

    def draw(self, scene: Scene) -> None:
        self.plot.x_range.update(start=scene.edges[0], end=scene.edges[-1])
        faults = [one for one in reversed(scene.findings.values()) if one.severity != INFO]
        figures.fill(self._boxes, stacked([finding_marks(scene, one, 0, 0.55) for one in faults]))
