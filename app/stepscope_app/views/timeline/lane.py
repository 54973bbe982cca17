"""A lane of the timeline, and the drawing that it makes of a viewport."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Array, Columns
from stepscope_app.data.contents import Has
from stepscope_app.plots.binning.viewport import Lines, Viewport
from stepscope_app.views.timeline.scale import Scale

BOX_SIDES = ("left", "right", "top", "bottom")


@dataclass(frozen=True)
class Boxes:
    """Rectangles with the columns of BOX_SIDES, and perhaps a tooltip each."""

    sides: Columns
    colour: str
    alpha: float
    texts: Sequence[str] | str | None = None


@dataclass(frozen=True)
class Line:
    """A line, which a NaN breaks. Its name is its tooltip."""

    xs: Array
    ys: Array
    colour: str
    name: str
    is_dashed: bool = False
    is_on_right_scale: bool = False


@dataclass(frozen=True)
class Area:
    """A shaded band between two lines."""

    xs: Array
    lows: Array
    highs: Array
    colour: str


@dataclass(frozen=True)
class Dots:
    """Points with a tooltip each. A "dash" is an upright tick."""

    xs: Array
    ys: Array
    colour: str
    texts: Sequence[str]
    marker: str = "circle"
    alpha: float = 1.0


@dataclass
class Drawing:
    """What a lane shows, in its own units. With a `height` of 0 pixels it is only a heading."""

    title: str
    height: int = 0
    scale: Scale = field(default_factory=lambda: Scale(0, 1, {}))
    legend: dict[str, str] = field(default_factory=dict)  # a colour for each name
    note: str = ""
    right_scale: Scale | None = None
    boxes: list[Boxes] = field(default_factory=list)
    areas: list[Area] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    dots: list[Dots] = field(default_factory=list)


class Lane:
    """One band of the timeline. It has no Bokeh models of its own: its stack paints it."""

    needs: ClassVar[Has] = Has.NOTHING  # It is left out for a run that lacks these.

    def draw(self, viewport: Viewport) -> Drawing | None:
        """Returns what is to be shown, or None if the run has no data for this lane."""
        raise NotImplementedError

    def stream_in_row(self, row: int) -> Stream | None:
        """Returns the stream of a row, if the lane has a row for each stream."""
        return None


def named_lines(lines: Lines, colours: dict[str, str], **style: bool) -> list[Line]:
    return [Line(xs, ys, colours[name], name, **style) for name, (xs, ys) in lines.items()]


def highest(lines: Lines, at_least: float) -> float:
    return max([at_least, *(float(ys.max()) for _, ys in lines.values() if len(ys))])


def title_for(title: str, viewport: Viewport) -> str:
    """Returns a lane's title, with the name of the picked stream if there is one."""
    return title if viewport.only is None else f"{title} of {viewport.only.name}"
