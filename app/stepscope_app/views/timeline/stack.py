"""Lanes above each other, on one x range, with one crosshair and one cursor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bokeh import models
from bokeh.models.annotations.geometry import Span

from stepscope_app.colours import BLUE, GREY
from stepscope_app.data.contents import Has
from stepscope_app.plots import style
from stepscope_app.plots.binning.axis import LABELS
from stepscope_app.plots.binning.viewport import Viewport
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.episodes import EpisodesLane
from stepscope_app.views.timeline.events import EventsLane
from stepscope_app.views.timeline.findings import FindingsLane
from stepscope_app.views.timeline.frames import FramesLane
from stepscope_app.views.timeline.lane import Lane
from stepscope_app.views.timeline.resources import CpuLane, GpuLane, MemoryLane
from stepscope_app.views.timeline.timing import LatencyLane, TimeSplitLane

ALL_LANES = (
    FindingsLane, EpisodesLane, LatencyLane, TimeSplitLane, FramesLane, MemoryLane, CpuLane,
    GpuLane, EventsLane,
)  # fmt: skip


class LaneStack:
    """The lanes between two rulers. `on_add` is called with each lane that is added."""

    def __init__(
        self, kinds: Sequence[type[Lane]] = ALL_LANES, on_add: Callable[[Lane], None] | None = None
    ) -> None:
        self.x_range = models.Range1d(start=0, end=1, name="timeline_range")
        self.lanes: list[Lane] = []
        self._on_add = on_add
        self._crosshair = Span(dimension="height", line_color=GREY, line_alpha=0.7)
        self._cursor = figures.source("x")
        self._unit = ""
        self._rulers = [self._new_ruler("above"), self._new_ruler("below")]
        self.layout = models.Column(children=list(self._rulers), sizing_mode="stretch_width")
        for kind in kinds:
            self.add(kind(self.x_range))

    def add(self, lane: Lane) -> None:
        plot = lane.plot
        plot.name = type(lane).__name__
        plot.xgrid.axis = self._rulers[0].xaxis[0]
        # The plain wheel scrolls the page.
        zoom = models.WheelZoomTool(dimensions="width", modifiers="ctrl", speed=1 / 300)
        box = models.BoxZoomTool(dimensions="width")
        plot.add_tools(zoom, box, models.CrosshairTool(overlay=self._crosshair))
        plot.toolbar.update(active_drag=box, active_scroll=zoom)
        plot.vspan(x="x", source=self._cursor, line_color=BLUE, line_dash=[3, 3])
        self.lanes.append(lane)
        self._arrange()
        if self._on_add is not None:
            self._on_add(lane)

    def remove(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        self._arrange()

    def draw(self, viewport: Viewport, unit: str) -> None:
        self.x_range.update(start=viewport.edges[0], end=viewport.edges[-1])
        if not viewport.data.has(Has.CLOCK):
            unit = "line"
        if unit != self._unit:
            self._unit = unit
            for ruler in self._rulers:
                style.set_x_unit(ruler, unit)
            self._rulers[-1].xaxis.axis_label = LABELS[unit]
        for lane in self.lanes:
            if viewport.data.has(lane.needs):
                lane.draw(viewport)
            else:
                lane.show(False)

    def place_cursor(self, x: float | None) -> None:
        figures.fill(self._cursor, {"x": [] if x is None else [x]})

    def _arrange(self) -> None:
        parts = [part for lane in self.lanes for part in (lane.heading, lane.plot)]
        self.layout.children = [self._rulers[0], *parts, self._rulers[1]]

    def _new_ruler(self, side: str) -> Any:
        ruler = figures.new_figure(1, x_range=self.x_range, y_range=(0, 1), x_axis_location=side)
        ruler.update(min_border_top=0, min_border_bottom=0)
        ruler.yaxis.visible = ruler.grid.visible = False
        ruler.scatter([], [])  # Bokeh warns of a plot that has nothing to draw.
        return ruler
