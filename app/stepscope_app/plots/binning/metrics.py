"""Logged values within a viewport."""

from __future__ import annotations

import numpy as np

from stepscope.store import schema
from stepscope.store.schema import Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.grouping import select, sorted_by
from stepscope_app.data.run_data import RunData
from stepscope_app.plots.binning.viewport import Viewport

# Larger values overflow the arithmetic of an axis.
MAX_MAGNITUDE = 1e300


def metric_names(data: RunData) -> dict[str, int]:
    """Returns the id of each logged value by its name, in alphabetical order."""
    names = np.unique(data.digest(digests.METRIC_BINS)["name"]).tolist()
    return dict(sorted((data.record.names.get(name, "?"), name) for name in names))


def metric_line(viewport: Viewport, name: str) -> tuple[Array, Array]:
    """Returns the xs and ys of a logged value. A NaN breaks the line where it was not finite."""
    key = metric_names(viewport.data).get(name, -1)
    bins = viewport.data.digest(digests.METRIC_BINS)
    bins = select(bins, bins["name"] == key)
    times, values = np.append(bins["start"], bins["end"]), np.append(bins["low"], bins["high"])
    if viewport.is_zoomed_in and (bins["end"] > bins["start"]).any():
        # The bins outside stay, so that the line enters from the edges.
        rows = viewport.data.rows("signals", viewport.start, viewport.end)
        is_own = (rows["kind"] == schema.METRIC) & (rows["name"].astype(np.int64) == key)
        is_outside = ~viewport.overlaps(times, times)
        times = np.append(times[is_outside], rows["time"][is_own] / 1e9)
        values = np.append(values[is_outside], rows["value"][is_own])
    elif (bins["end"] == bins["start"]).all():  # Each value is a bin of its own.
        times, values = bins["start"], bins["low"]
    points = select({"time": times, "value": values}, np.abs(values) < MAX_MAGNITUDE)
    points = sorted_by(points, "time")
    xs, ys = viewport.line(points["time"], points["value"])
    breaks = np.sort(viewport.axis.x(non_finite_spans(viewport, name)["start"]))
    positions, first = np.unique(np.searchsorted(xs, breaks), return_index=True)
    return np.insert(xs, positions, breaks[first]), np.insert(ys, positions, np.nan)


def non_finite_spans(viewport: Viewport, name: str) -> Columns:
    """Returns the `start`, `end` and `count` of each span in which a value was NaN or infinite."""
    spans = viewport.data.digest(digests.NON_FINITE_METRICS)
    return select(spans, spans["name"] == metric_names(viewport.data).get(name, -1))
