"""The style of all plots, and the helpers that fill them."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from bokeh import models
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure

from stepscope_app.colours import GREY
from stepscope_app.plots.style import FONT, style_axis
from stepscope_app.views.base.markup import STYLE, Html, shown

LEFT_MARGIN_PIXELS = 132
RIGHT_MARGIN_PIXELS = 56


def new_figure(height: int, **options: Any) -> Any:
    """Returns an empty plot with no tools, whose frame lines up with those of all others."""
    plot: Any = figure(
        frame_height=height,
        sizing_mode="stretch_width",
        tools="",
        toolbar_location=None,
        styles={"outline": "none"},
        background_fill_color=GREY,
        background_fill_alpha=0.05,
        border_fill_color=None,
        outline_line_color=None,
        min_border_left=LEFT_MARGIN_PIXELS,
        min_border_right=RIGHT_MARGIN_PIXELS,
        min_border_top=5,
        min_border_bottom=5,
        **options,
    )
    for axis in plot.axis:
        style_axis(axis)
    plot.grid.grid_line_color, plot.grid.grid_line_alpha = GREY, 0.16
    plot.yaxis[0].ticker.desired_num_ticks = 3
    return plot


def label_rows(plot: Any, labels: Sequence[str], row_height: int, max_chars: int = 22) -> None:
    """Gives the y axis a row for each label, from the top down, and sizes the plot to fit."""
    names = [shown(label) for label in labels]
    names = [name if len(name) <= max_chars else f"…{name[1 - max_chars :]}" for name in names]
    if plot.tags != names or not names:
        plot.tags = names
        plot.yaxis.ticker = models.FixedTicker(ticks=list(range(len(names))))
        # Unlike label overrides, a formatter reads no TeX in the names.
        code = "return names[tick]"
        plot.yaxis.formatter = models.CustomJSTickFormatter(args={"names": names}, code=code)
        plot.y_range.update(start=max(1, len(names)) - 0.5, end=-0.5)
        plot.frame_height = row_height * max(1, len(names))
        plot.ygrid.visible = False


def source(*columns: str) -> Any:
    return models.ColumnDataSource({name: [] for name in columns})


def fill(target: Any, columns: Mapping[str, Any]) -> None:
    """Replaces a source's rows. Columns that are not given become empty."""
    filled = {name: columns.get(name, []) for name in target.data}
    for name, values in filled.items():
        if name == "text":
            filled[name] = [shown(text) for text in values]
        elif not isinstance(values, list):
            values = np.asarray(values)
            filled[name] = values.tolist() if values.dtype.kind in "OUT" else _portable(values)
    if any(len(values) for values in (*filled.values(), *target.data.values())):
        target.data = filled


def _portable(values: Any) -> Any:
    """Returns numbers in a type that Bokeh sends as bytes."""
    return values if values.dtype in (np.float32, np.uint32) else values.astype(float)


def add_tooltip(plot: Any, *renderers: Any) -> None:
    """Shows the renderers' `text` column on hover. Bokeh escapes it."""
    style = html.escape(f"font: 12px {FONT}; color: #1c2128; max-width: 420px")
    hover = models.HoverTool(renderers=list(renderers), limit=3, point_policy="follow_mouse")
    hover.tooltips = f'<div style="{style}">@text</div>'
    plot.add_tools(hover)


def caption(content: Html | None = None) -> Any:
    """Returns a line of HTML to put among plots, lined up with their frames."""
    div = Div(sizing_mode="stretch_width", disable_math=True, stylesheets=[STYLE])
    div.margin = (5, 0, 0, LEFT_MARGIN_PIXELS)
    set_caption(div, content or Html())
    return div


def set_caption(div: Any, content: Html) -> None:
    div.text = f'<div class="s">{content}</div>'
