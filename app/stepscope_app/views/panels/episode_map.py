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
from stepscope_app.findings.common.model import INFO, occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column, plot_pane

MAX_CELLS_A_SIDE = 400
# With more steps than this, only the slow ones are read for the latency colours.
MAX_STEPS_READ = 500_000
MAX_STREAMS_LISTED = 500
# Labels and colours, in rising order of harm: a cell that holds several shows the worst.
STATES = {"Healthy": "#80889355", "Note": SKY} | {
    kind.title: kind.colour for kind in reversed(KINDS.values()) if kind.colour
}


class EpisodeMap(View):
    follows = ("diagnosis", "finding", "occurrence", "stream")

    def build(self) -> Any:
        self._colouring = "state"
        self._controls = Surface(colouring=self._colour_by, stream=self._choose_stream)
        self._plot = figures.new_figure(
            300,
            x_range=(0, 1),
            y_range=(1, 0),
            x_axis_label="step of the episode",
            y_axis_label="episode",
        )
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
        size = int(episodes["episode"].max()) + 1, int(episodes["last_step"].max()) + 1
        grid = _Grid(*size)
        grid.paint(
            episodes["episode"].to_numpy(),
            np.zeros(len(episodes)),
            episodes["last_step"].to_numpy(),
            0,
        )
        key = (
            self._paint_states(grid, stream)
            if self._colouring == "state"
            else self._paint_latency(grid, stream, episodes)
        )
        for colouring, image in self._images.items():
            image.visible = colouring == self._colouring
        self._cells.data = {"image": [grid.cells], "dw": [size[1]], "dh": [size[0]]}
        self._plot.x_range.end, self._plot.y_range.start = size[1], size[0]
        names = [
            one.name
            for one in self.data.record.streams.values()
            if not (one.is_hidden or one.is_batch)
        ]
        listed = {name: name for name in [*names[:MAX_STREAMS_LISTED], stream.name]}
        self._controls.display(
            tag(
                ".row.pad",
                markup.choices(
                    "colouring", {"state": "Frame state", "latency": "Latency"}, self._colouring
                )
                if self.data.has(Has.STEPS)
                else None,
                markup.dropdown("stream", listed, stream.name, "Stream")
                if len(names) > 1
                else None,
                key if stream.has_step_rows else tag("span.soft", "The length of each episode"),
                tag("span.soft.push", "Click to inspect a step"),
            )
        )

    def _episodes(self, stream: Stream | None) -> pd.DataFrame:
        episodes = self.data.episodes()
        return episodes[episodes["stream"] == (stream.id if stream else -1)]

    def _paint_states(self, grid: _Grid, stream: Stream) -> markup.Html:
        seen = {"Healthy"}
        for finding in self.selection.findings.values():
            if KINDS[finding.kind].colour:
                occurrences = occurrence_table(finding).dropna(
                    subset=["stream_id", "episode", "first_step", "last_step"]
                )
                occurrences = occurrences[occurrences["stream_id"] == stream.id]
                state = "Note" if finding.severity == INFO else KINDS[finding.kind].title
                places = (
                    occurrences[name].to_numpy(float)
                    for name in ("episode", "first_step", "last_step")
                )
                episodes, first, last = places
                grid.paint(episodes, first, last, list(STATES).index(state))
                seen |= {state} if len(occurrences) else set()
        return markup.legend("", [entry for entry in STATES.items() if entry[0] in seen])

    def _paint_latency(self, grid: _Grid, stream: Stream, episodes: pd.DataFrame) -> markup.Html:
        """Each call's own time and the gap before it."""
        if episodes["length"].sum() <= MAX_STEPS_READ:
            calls = self.data.rows(
                "calls", episodes["start"].min(), episodes["end"].max(), stream.source
            )
            own = (calls["stream"] == stream.id) & (calls["kind"] <= schema.STEP)
            episode, step = calls["episode"][own], calls["step"][own]
            seconds = (calls["duration"] + np.maximum(calls["gap"], 0))[own] / 1e9
            usual = float(np.quantile(seconds, 0.05)) if len(seconds) else 1e-6
        else:
            slow, bins = self.data.table(digests.SLOW_CALLS), self.data.table(digests.CALL_BINS)
            slow = slow[slow["stream"] == stream.id]
            episode, step, seconds = (
                slow[name].to_numpy() for name in ("episode", "step", "seconds")
            )
            usual = float(
                bins["typical"][
                    (bins["source"] == stream.source) & (bins["timer"] == timing.STEP)
                ].median()
            )
        usual = max(usual, 1e-7)
        grid.cells += usual
        np.fmax.at(grid.cells, grid.cell_of(episode, step), seconds)
        longest = max(float(seconds.max(initial=0)), 10 * usual)
        self._by_latency.update(low=usual, high=longest)
        levels = zip(np.geomspace(usual, longest, 5), palettes.viridis(5), strict=True)
        return markup.legend(
            "",
            [(words.duration(level), colour) for level, colour in levels],
            "a call and the gap before it",
        )

    def _colour_by(self, colouring: str) -> None:
        self._colouring = "latency" if colouring == "latency" else "state"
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
                own = (
                    (calls["stream"] == stream.id)
                    & (calls["episode"] == episode.episode)
                    & (calls["step"] <= event.x)
                )
                self.selection.reveal(
                    calls["time"][own].max() / 1e9 if own.any() else episode.start, stream
                )


class _Grid:
    """Episodes by steps, shrunk to a size that can be sent. A cell keeps its largest value."""

    def __init__(self, episodes: int, steps: int) -> None:
        shape = min(episodes, MAX_CELLS_A_SIDE), min(steps, MAX_CELLS_A_SIDE)
        self._scale = shape[0] / episodes, shape[1] / steps
        self.cells = np.full(shape, np.nan, np.float32)

    def cell_of(self, episodes: Array, steps: Array) -> tuple[Array, Array]:
        rows, columns = (
            np.minimum((values * scale).astype(np.intp), size - 1)
            for values, scale, size in zip(
                (episodes, steps), self._scale, self.cells.shape, strict=True
            )
        )
        return rows, columns

    def paint(self, episodes: Array, first_steps: Array, last_steps: Array, value: float) -> None:
        rows, first = self.cell_of(episodes, first_steps)
        edges = np.zeros((self.cells.shape[0], self.cells.shape[1] + 1), np.int32)
        np.add.at(edges, (rows, first), 1)
        np.add.at(edges, (rows, self.cell_of(episodes, last_steps)[1] + 1), -1)
        covered = edges.cumsum(axis=1)[:, :-1] > 0
        self.cells[covered] = np.fmax(self.cells[covered], value)
