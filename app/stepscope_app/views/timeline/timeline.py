"""The linked lanes, with their controls and the minimap."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import events, models

from stepscope_app.colours import BLUE
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.plots.binning.axis import Axis, axis_of, units_of
from stepscope_app.plots.binning.metrics import metric_names
from stepscope_app.plots.binning.viewport import Viewport
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.markup import button, tag
from stepscope_app.views.base.selection import AXES, USER_CHOICES, toggled
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import CARD, View, column, plot_pane
from stepscope_app.views.timeline.events import ScalarLane
from stepscope_app.views.timeline.findings import FindingsLane, Minimap
from stepscope_app.views.timeline.lane import Lane
from stepscope_app.views.timeline.stack import LaneStack

MIN_WINDOW_SECONDS = 1e-4


class Timeline(View):
    """The lanes, which follow the selection and turn clicks and zooms into changes of it."""

    follows = ("version", "diagnosis", *USER_CHOICES)

    def build(self) -> Any:
        self._controls = Surface(
            axis=lambda unit: self.selection.change(axis=unit if unit in AXES else "time"),
            whole=lambda _: self.selection.change(window=None),
            wider=lambda _: self._move(0, 4),
            earlier=lambda _: self._move(-0.5, 1),
            later=lambda _: self._move(0.5, 1),
            scalar=self._toggle_scalar,
        )
        self.stack = LaneStack(on_add=self._listen_to)
        self._scalars: dict[str, Lane] = {}
        self._drawn: object = None
        self._minimap = Minimap(models.Range1d(start=0, end=1))
        self._minimap.plot.margin = (0, 0, 8, 0)
        self._window = figures.source("left", "right")
        style = {"color": BLUE, "fill_alpha": 0.15, "line_width": 1.5}
        self._minimap.plot.quad("left", "right", 1, -1, source=self._window, **style)
        self._minimap.plot.on_event(events.Tap, self._centre_on)
        parts = [self._minimap.plot, self.stack.layout]
        lanes = models.Column(children=parts, sizing_mode="stretch_width")
        return column(self._controls, plot_pane(lanes), styles=CARD)

    @property
    def _axis(self) -> Axis:
        return axis_of(self.data, self.selection.axis)

    def draw(self) -> None:
        selection = self.selection
        first, last = self.data.time_range()
        whole = first, max(last, first + 1e-3) + (last - first) / 200
        window: tuple[float, float] = selection.window or whole
        stream = selection.inspected_stream
        self._show_controls()
        self._match_scalars()
        contents = self.data.version, id(selection.diagnosis), tuple(self._scalars)
        state = contents, window, selection.axis, stream
        if state != self._drawn:
            self._drawn = state
            viewport = Viewport(self.data, self._axis, *window, selection.findings, stream)
            self.stack.draw(viewport, selection.axis)
            self._minimap.draw(Viewport(self.data, self._axis, *whole, selection.findings))
            box = {"left": viewport.edges[:1], "right": viewport.edges[-1:]}
            figures.fill(self._window, box if selection.window else {})
        is_pinned = selection.chosen_occurrence is not None or selection.moment is not None
        cursor = float(self._axis.x(selection.inspected_moment)) if is_pinned else None
        self.stack.place_cursor(cursor)

    def _show_controls(self) -> None:
        selection = self.selection
        is_whole = selection.window is None
        scalars = {
            name: ("✓ " if name in selection.scalars else "") + name
            for name in metric_names(self.data)
        }
        units = {unit: unit.capitalize() for unit in units_of(self.data)}
        picker = markup.dropdown("scalar", {"": "Logged values…", **scalars}, "", "Logged values")
        zoom_buttons = [
            button("←", "earlier", disabled=is_whole, title="Earlier"),
            button("→", "later", disabled=is_whole, title="Later"),
            button("Zoom out", "wider", disabled=is_whole),
            button("Whole run", "whole", disabled=is_whole),
        ]
        controls = [
            markup.choices("axis", units, selection.axis),
            picker if scalars else None,
            tag("span.soft.push", "Drag to zoom, click to inspect"),
            tag(".choices", zoom_buttons),
        ]
        self._controls.display(tag(".row.pad", tag("h2", "Timeline"), controls))

    def _toggle_scalar(self, name: str) -> None:
        if name:
            self.selection.change(scalars=toggled(self.selection.scalars, name))

    def _match_scalars(self) -> None:
        wanted = [name for name in self.selection.scalars if name in metric_names(self.data)]
        for name in set(self._scalars).difference(wanted):
            self.stack.remove(self._scalars.pop(name))
        for name in wanted:
            if name not in self._scalars:
                self._scalars[name] = ScalarLane(self.stack.x_range, name)
                self.stack.add(self._scalars[name])

    def _listen_to(self, lane: Lane) -> None:
        lane.plot.on_event(events.RangesUpdate, self._zoomed)
        lane.plot.on_event(events.Tap, lambda event: self._tapped(lane, event))

    def _zoomed(self, event: Any) -> None:
        with self.data.lock:
            self._set_window(self._axis.time(event.x0), self._axis.time(event.x1))

    def _tapped(self, lane: Lane, event: Any) -> None:
        with self.data.lock:
            moment, row = self._axis.time(event.x), round(event.y)
            if isinstance(lane, FindingsLane) and 0 <= row < len(lane.keys):
                table = occurrence_table(self.selection.findings[lane.keys[row]])
                distance = np.fmax(table["start"] - moment, moment - table["end"]).to_numpy()
                self.selection.choose(lane.keys[row], int(distance.argmin()) if len(table) else 0)
            else:
                self.selection.inspect(moment, lane.stream_in_row(event.y))

    def _centre_on(self, event: Any) -> None:
        with self.data.lock:
            start, end = self.selection.window or (0, np.ptp(self.data.time_range()) / 10)
            moment = self._axis.time(event.x)
            self._set_window(moment - (end - start) / 2, moment + (end - start) / 2)

    def _move(self, shift: float, scale: float) -> None:
        if self.selection.window is not None:
            start, end = self.selection.window
            middle, half = (start + end) / 2 + shift * (end - start), scale * (end - start) / 2
            self._set_window(middle - half, middle + half)

    def _set_window(self, start: float, end: float) -> None:
        first, last = self.data.time_range()
        is_whole = start <= first and end >= last
        self._drawn = None  # The browser has moved the range, even if the selection stays.
        window = start, max(end, start + MIN_WINDOW_SECONDS)
        self.selection.change(window=None if is_whole else window)
        self.redraw()
