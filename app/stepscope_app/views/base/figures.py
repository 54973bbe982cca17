"""Data sources and tooltips of Bokeh plots, in which users' text stays text."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

import numpy as np
from bokeh import models

from stepscope_app.plots.style import FONT
from stepscope_app.views.base.markup import shown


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
