"""The base class of the timeline's lanes."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from bokeh import models

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Columns
from stepscope_app.data.contents import Has
from stepscope_app.plots.binning.viewport import Lines, Viewport
from stepscope_app.views.base import figures, markup

BOX_SIDES = ("left", "right", "top", "bottom")


class Lane:
    """One plot of the timeline, with its heading. `build` adds glyphs, and `draw` fills them."""

    needs: ClassVar[Has] = Has.NOTHING  # It is left out for a run that lacks these.
    height: ClassVar[int] = 64
    y_axis_type: ClassVar[str] = "linear"

    def __init__(self, x_range: Any) -> None:
        self.heading = figures.caption()
        ranges = {"x_range": x_range, "y_range": models.Range1d(start=0.1, end=1)}
        self.plot = figures.new_figure(self.height, y_axis_type=self.y_axis_type, **ranges)
        self.plot.xaxis.visible = False
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def draw(self, viewport: Viewport) -> None:
        raise NotImplementedError

    def stream_in_row(self, y: float) -> Stream | None:
        """Returns the stream at a height, if the lane has a row for each stream."""
        return None

    def set_heading(self, title: str, keys: dict[str, str] | None = None, note: str = "") -> None:
        figures.set_caption(self.heading, markup.legend(title, (keys or {}).items(), note))

    def show(self, has_data: bool, keeps_heading: bool = False) -> bool:
        """Shows the lane if it has data and hides it if not. Returns `has_data`."""
        self.plot.visible, self.heading.visible = has_data, has_data or keeps_heading
        return has_data

    def add_boxes(self, alpha: float, has_tooltip: bool = False) -> Any:
        """Adds rectangles to the plot, and returns their source."""
        boxes = figures.source(*BOX_SIDES, "colour", *(["text"] if has_tooltip else []))
        # The outline keeps even the narrowest one a pixel wide.
        style = {"color": "colour", "fill_alpha": alpha, "line_alpha": min(1, alpha + 0.2)}
        renderer = self.plot.quad(*BOX_SIDES, source=boxes, **style)
        if has_tooltip:
            figures.add_tooltip(self.plot, renderer)
        return boxes

    def add_lines(self, **style: Any) -> Any:
        """Adds lines to the plot, and returns their source."""
        lines = figures.source("xs", "ys", "colour", "text")
        renderer = self.plot.multi_line(
            "xs", "ys", source=lines, color="colour", line_width=1.5, **style
        )
        figures.add_tooltip(self.plot, renderer)
        return lines


def coloured(boxes: Columns, colour: str, text: str | None = None) -> Columns:
    """Returns the boxes with one colour, and one tooltip if a text is given."""
    count = len(boxes["left"])
    tooltips = {} if text is None else {"text": np.full(count, text, object)}
    return {**boxes, "colour": np.full(count, colour), **tooltips}


def fill_lines(target: Any, lines: Lines, colours: dict[str, str]) -> float:
    """Replaces the lines of a source, and returns their highest value."""
    xs, ys = ([line[axis] for line in lines.values()] for axis in (0, 1))
    line_colours = [colours[name] for name in lines]
    figures.fill(target, {"xs": xs, "ys": ys, "colour": line_colours, "text": list(lines)})
    return max((float(values.max()) for values in ys if len(values)), default=0.0)
