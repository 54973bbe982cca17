"""What a lane is given, and what all lanes have."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from bokeh import models

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.chunks import Chunk
from stepscope_app.data.contents import Has
from stepscope_app.data.digests.timing import BINS_A_SEGMENT
from stepscope_app.data.grouping import begins_group, bounds, concatenate, reduce_groups, select
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import Finding
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.axis import Axis

COLUMNS = 600
# A range with more calls than this is drawn from the digests' bins instead of from the rows.
MAX_ROWS = 150_000
NARROW_COLUMNS = 8


@dataclass(frozen=True)
class Scene:
    """One range of one run."""

    data: RunData
    axis: Axis
    start: float
    end: float
    findings: dict[str, Finding]
    stream: Stream | None = None
    columns: int = COLUMNS
    shared: dict[str, Columns] = field(default_factory=dict)  # what several lanes need

    @functools.cached_property
    def edges(self) -> Array:
        """Of the columns, on the x axis."""
        return np.linspace(self.axis.x(self.start), self.axis.x(self.end), self.columns + 1)

    @functools.cached_property
    def call_bins(self) -> Columns:
        """A segment that is only a few columns wide has its bins merged, once."""
        narrow = NARROW_COLUMNS * (self.end - self.start) / self.columns
        parts = [
            _merged_bins(chunk)
            if chunk.time_range[1] - chunk.time_range[0] < narrow
            else chunk.digest[digests.CALL_BINS]
            for chunk in self.data.digested("calls")
            if chunk.digest
            and chunk.time_range[0] <= self.end
            and chunk.time_range[1] >= self.start
        ]
        return self.visible(stacked(parts) or digests.CALL_BINS.empty())

    @functools.cached_property
    def is_close(self) -> bool:
        """Whether so few rows are in sight that they can be read one by one."""
        progress = self.data.digest(digests.PROGRESS, self.start, self.end)
        is_inside = (progress["time"] >= self.start) & (progress["time"] <= self.end)
        return bool(progress["steps"][is_inside].sum() <= MAX_ROWS)

    def visible(self, rows: Columns) -> Columns:
        return select(rows, (rows["end"] >= self.start) & (rows["start"] <= self.end))

    def column_of(self, times: Array) -> Array:
        width = max(self.edges[1] - self.edges[0], 1e-12)
        columns: Array = np.clip((self.axis.x(times) - self.edges[0]) // width, -1, self.columns)
        return columns.astype(np.intp)

    def band(self, starts: Array, ends: Array, low: Array, high: Array) -> Columns:
        """The lowest and highest value in each column, so that no spike is ever averaged away."""
        columns = self.column_of(starts)
        order = np.argsort(columns, kind="stable")
        first = np.flatnonzero(begins_group(columns[order]))
        return {
            "left": self.axis.x(reduce_groups(np.minimum, starts[order], first)),
            "right": self.axis.x(reduce_groups(np.maximum, ends[order], first)),
            "bottom": reduce_groups(np.fmin, low[order].astype(float), first),
            "top": reduce_groups(np.fmax, high[order].astype(float), first),
        }

    def line(self, times: Array, values: Array) -> tuple[Array, Array]:
        """Samples in order of time, as a line through the extremes of each column."""
        known = ~np.isnan(values)
        times, values = times[known], values[known]
        first, last = np.searchsorted(times, [self.start, self.end])
        times, values = times[max(0, first - 1) : last + 1], values[max(0, first - 1) : last + 1]
        if len(times) <= 2 * self.columns:
            return self.axis.x(times), values
        band = self.band(times, times, values, values)
        pairs = ((band["left"], band["right"]), (band["bottom"], band["top"]))
        xs, ys = (np.stack(pair, axis=1).ravel() for pair in pairs)
        return xs, ys


class Lane:
    needs: ClassVar[Has] = Has.NOTHING  # It is left out for a run that lacks these.
    height: ClassVar[int] = 64
    y_axis_type: ClassVar[str] = "linear"

    def __init__(self, x_range: Any) -> None:
        self.heading = figures.caption()
        self.plot = figures.new_figure(
            self.height,
            x_range=x_range,
            y_range=models.Range1d(start=0.1, end=1),
            y_axis_type=self.y_axis_type,
        )
        self.plot.xaxis.visible = False
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def draw(self, scene: Scene) -> None:
        raise NotImplementedError

    def stream_in_row(self, y: float) -> Stream | None:
        """The stream that a click at this height means, if the lane has one in each row."""
        return None

    def set_heading(self, title: str, keys: dict[str, str] | None = None, note: str = "") -> None:
        figures.set_caption(self.heading, markup.legend(title, (keys or {}).items(), note))

    def show(self, has_data: bool, keeps_heading: bool = False) -> bool:
        self.plot.visible, self.heading.visible = has_data, has_data or keeps_heading
        return has_data

    def add_boxes(self, alpha: float, has_tooltip: bool = False) -> Any:
        """Their outline keeps even the narrowest one a pixel wide."""
        tooltip = ["text"] if has_tooltip else []
        boxes = figures.source("left", "right", "bottom", "top", "colour", *tooltip)
        renderer = self.plot.quad(
            "left",
            "right",
            "top",
            "bottom",
            source=boxes,
            color="colour",
            fill_alpha=alpha,
            line_alpha=min(1, alpha + 0.2),
        )
        if has_tooltip:
            figures.add_tooltip(self.plot, renderer)
        return boxes

    def add_lines(self, **style: Any) -> Any:
        lines = figures.source("xs", "ys", "colour", "text")
        renderer = self.plot.multi_line(
            "xs", "ys", source=lines, color="colour", line_width=1.5, **style
        )
        figures.add_tooltip(self.plot, renderer)
        return lines


def _merged_bins(chunk: Chunk) -> Columns:
    if "merged_bins" not in chunk.derived and chunk.digest is not None:
        bins = chunk.digest[digests.CALL_BINS]
        nth = np.arange(len(bins["timer"])) // (BINS_A_SEGMENT // NARROW_COLUMNS)
        first, last = bounds(begins_group(bins["timer"], nth))
        chunk.derived["merged_bins"] = {
            **select(bins, first),
            "end": bins["end"][last],
            "total": reduce_groups(np.add, bins["total"], first),
            "low": reduce_groups(np.minimum, bins["low"], first),
            "high": reduce_groups(np.maximum, bins["high"], first),
        }
    merged: Columns = chunk.derived["merged_bins"]
    return merged


def stacked(parts: list[Columns]) -> Columns:
    return dict(concatenate(parts)) if parts else {}


def coloured(boxes: Columns, colour: str) -> Columns:
    return {**boxes, "colour": np.full(len(boxes["left"]), colour)}


def fill_lines(
    target: Any, lines: dict[str, tuple[Array, Array]], colours: dict[str, str]
) -> float:
    """Gives the highest value."""
    xs, ys = ([line[axis] for line in lines.values()] for axis in (0, 1))
    figures.fill(
        target,
        {"xs": xs, "ys": ys, "colour": [colours[name] for name in lines], "text": list(lines)},
    )
    return max((float(values.max()) for values in ys if len(values)), default=0.0)
