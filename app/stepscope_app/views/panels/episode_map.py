"""A row for each episode and a column for each step: a fault's pattern is a shape."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from bokeh import events, models, palettes

from stepscope import words
from stepscope.runinfo.streams import Stream
from stepscope.store import schema
from stepscope.store.schema import Array
from stepscope_app.colours import SKY
from stepscope_app.data import digests
from stepscope_app.data.contents import Has
from stepscope_app.data.digests import timing
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.plots.filters import is_fault, visible_streams
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column, plot_pane

MAX_CELLS_PER_SIDE = 400
# With more steps than this, only the slow ones are read for the latency colours.
MAX_STEPS_READ = 500_000
MAX_STREAMS_LISTED = 500
_COLOURINGS = {"state": "Frame state", "latency": "Latency"}
# Labels and colours, in rising order of harm: a cell that holds several shows the worst.
STATES = {"Healthy": "#80889355", "Note": SKY} | {
    kind.title: kind.colour for kind in reversed(KINDS.values()) if kind.colour
}


class EpisodeMap(View):
    follows = ("diagnosis", "finding", "occurrence", "stream")

    def build(self) -> Any:
        self._colouring = "state"
        self._controls = Surface(colouring=self._colour_by, stream=self._choose_stream)
        labels = {"x_axis_label": "step of the episode", "y_axis_label": "episode"}
        self._plot = figures.new_figure(300, x_range=(0, 1), y_range=(1, 0), **labels)
        self._plot.yaxis[0].ticker.update(desired_num_ticks=6, min_interval=1)
        self._plot.grid.visible = False
        self._cells = figures.source("image", "dw", "dh")
        by_state = models.LinearColorMapper(
            palette=list(STATES.values()), low=-0.5, high=len(STATES) - 0.5, nan_color="#00000000"
        )
        self._by_latency = models.LogColorMapper(
            palette=palettes.Viridis256, low=1e-6, high=1, nan_color="#00000000"
        )
        self._images = {
            colouring: self._plot.image(
                "image", x=0, y=0, dw="dw", dh="dh", source=self._cells, color_mapper=mapper
            )
            for colouring, mapper in (("state", by_state), ("latency", self._by_latency))
        }
        self._plot.on_event(events.Tap, self._tapped)
        return column(self._controls, plot_pane(self._plot))

    def draw(self) -> None:
        stream = self.selection.inspected_stream
        episodes = self._episodes(stream)
        self._plot.visible = len(episodes) > 0
        if stream is None or episodes.empty:
            self._controls.display(markup.empty("No episode of this run is known."))
            return
        numbers, last_steps = episodes["episode"].to_numpy(), episodes["last_step"].to_numpy()
        height, width = int(numbers.max()) + 1, int(last_steps.max()) + 1
        grid = _Grid(height, width)
        grid.paint(numbers, np.zeros(len(episodes)), last_steps, 0)
        if self._colouring == "state":
            legend = self._paint_states(grid, stream)
        else:
            legend = self._paint_latency(grid, stream, episodes)
        for colouring, image in self._images.items():
            image.visible = colouring == self._colouring
        self._cells.data = {"image": [grid.cells], "dw": [width], "dh": [height]}
        self._plot.x_range.end, self._plot.y_range.start = width, height
        self._show_controls(stream, legend)

    def _show_controls(self, stream: Stream, legend: markup.Html) -> None:
        names = [one.name for one in visible_streams(self.data)]
        listed = {name: name for name in [*names[:MAX_STREAMS_LISTED], stream.name]}
        colourings = markup.choices("colouring", _COLOURINGS, self._colouring)
        controls = [
            colourings if self.data.has(Has.STEPS) else None,
            markup.dropdown("stream", listed, stream.name, "Stream") if len(names) > 1 else None,
            legend if stream.has_step_rows else tag("span.soft", "The length of each episode"),
            tag("span.soft.push", "Click to inspect a step"),
        ]
        self._controls.display(tag(".row.pad", controls))

    def _episodes(self, stream: Stream | None) -> pd.DataFrame:
        episodes = self.data.episodes()
        return episodes[episodes["stream"] == (stream.id if stream else -1)]

    def _paint_states(self, grid: _Grid, stream: Stream) -> markup.Html:
        """Paints each occurrence in the colour of its kind, and returns the legend."""
        seen, extent = {"Healthy"}, ["episode", "first_step", "last_step"]
        for finding in self.selection.findings.values():
            if KINDS[finding.kind].colour:
                occurrences = occurrence_table(finding).dropna(subset=["stream_id", *extent])
                occurrences = occurrences[occurrences["stream_id"] == stream.id]
                state = KINDS[finding.kind].title if is_fault(finding) else "Note"
                episodes, first, last = (occurrences[name].to_numpy(float) for name in extent)
                grid.paint(episodes, first, last, list(STATES).index(state))
                seen |= {state} if len(occurrences) else set()
        return markup.legend("", [entry for entry in STATES.items() if entry[0] in seen])

    def _paint_latency(self, grid: _Grid, stream: Stream, episodes: pd.DataFrame) -> markup.Html:
        """Paints each call's duration plus the gap before it, and returns the legend."""
        if episodes["length"].sum() <= MAX_STEPS_READ:
            start, end = episodes["start"].min(), episodes["end"].max()
            calls = self.data.rows("calls", start, end, stream.source)
            own = (calls["stream"] == stream.id) & (calls["kind"] <= schema.STEP)
            episode, step = calls["episode"][own], calls["step"][own]
            seconds = (calls["duration"] + np.maximum(calls["gap"], 0))[own] / 1e9
            typical = float(np.quantile(seconds, 0.05)) if len(seconds) else 1e-6
        else:
            slow, bins = self.data.table(digests.SLOW_CALLS), self.data.table(digests.CALL_BINS)
            slow = slow[slow["stream"] == stream.id]
            episode, step = slow["episode"].to_numpy(), slow["step"].to_numpy()
            seconds = slow["seconds"].to_numpy()
            is_own = (bins["source"] == stream.source) & (bins["timer"] == timing.STEP)
            typical = float(bins["typical"][is_own].median())
        typical = max(typical, 1e-7)
        grid.cells += typical
        np.fmax.at(grid.cells, grid.cell_of(episode, step), seconds)
        longest = max(float(seconds.max(initial=0)), 10 * typical)
        self._by_latency.update(low=typical, high=longest)
        levels = map(words.duration, np.geomspace(typical, longest, 5))
        keys = zip(levels, palettes.viridis(5), strict=True)
        return markup.legend("", keys, "a call and the gap before it")

    def _colour_by(self, colouring: str) -> None:
        self._colouring = colouring if colouring in _COLOURINGS else "state"
        self.redraw()

    def _choose_stream(self, name: str) -> None:
        self.selection.change(finding="", stream=name, moment=self.selection.inspected_moment)

    def _tapped(self, event: Any) -> None:
        with self.data.lock:
            stream = self.selection.inspected_stream
            episodes = self._episodes(stream)
            for episode in episodes[episodes["episode"] == int(event.y)].itertuples():
                assert stream is not None
                calls = self.data.rows("calls", episode.start, episode.end, stream.source)
                own = (calls["stream"] == stream.id) & (calls["episode"] == episode.episode)
                times = calls["time"][own & (calls["step"] <= event.x)]
                self.selection.reveal(times.max() / 1e9 if len(times) else episode.start, stream)


class _Grid:
    """An image of episodes by steps, shrunk so that it can be sent. A cell keeps its maximum."""

    def __init__(self, episodes: int, steps: int) -> None:
        shape = min(episodes, MAX_CELLS_PER_SIDE), min(steps, MAX_CELLS_PER_SIDE)
        self._scale = shape[0] / episodes, shape[1] / steps
        self.cells = np.full(shape, np.nan, np.float32)

    def cell_of(self, episodes: Array, steps: Array) -> tuple[Array, Array]:
        height, width = self.cells.shape
        rows = np.minimum((episodes * self._scale[0]).astype(np.intp), height - 1)
        return rows, np.minimum((steps * self._scale[1]).astype(np.intp), width - 1)

    def paint(self, episodes: Array, first_steps: Array, last_steps: Array, value: float) -> None:
        rows, first = self.cell_of(episodes, first_steps)
        edges = np.zeros((self.cells.shape[0], self.cells.shape[1] + 1), np.int32)
        np.add.at(edges, (rows, first), 1)
        np.add.at(edges, (rows, self.cell_of(episodes, last_steps)[1] + 1), -1)
        covered = edges.cumsum(axis=1)[:, :-1] > 0
        self.cells[covered] = np.fmax(self.cells[covered], value)
