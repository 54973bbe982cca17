"""The monitor's samples within a viewport."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from stepscope.store.schema import Columns
from stepscope_app.data import digests
from stepscope_app.data.grouping import select, sorted_by
from stepscope_app.plots.binning.viewport import Lines, Viewport
from stepscope_app.plots.style import SERIES_COLOURS

MAX_PROCESSES = len(SERIES_COLOURS)
# Samples this far outside the range are read too, so that a line enters from the plot's edge.
MARGIN_SECONDS = 5.0


def sample_series(
    viewport: Viewport, table: str, key: str | None
) -> Iterator[tuple[str, int, Columns]]:
    """Yields the visible samples of each host and each value of `key`, in order of time."""
    start, end = viewport.start - MARGIN_SECONDS, viewport.end + MARGIN_SECONDS
    samples = viewport.data.digest(digests.SAMPLES[table], start, end)
    writers = viewport.data.source_owners()
    for host in viewport.data.record.hosts.values():
        sources = [source for source, (at, _) in writers.items() if at == host]
        own = select(samples, np.isin(samples["source"], sources))
        values = own[key] if key else np.zeros(len(own["time"]), int)
        for value, rows in pd.Series(values).groupby(values).indices.items():
            yield host.name, int(value), sorted_by(select(own, rows), "time")


def process_lines(viewport: Viewport, column: str) -> tuple[Lines, dict[str, str], str]:
    """Returns a line and a colour for each of the largest processes, and a note on the rest."""
    record = viewport.data.record
    titles = {(one.host.name, one.pid): f"{one.label} ({one.pid})" for one in record.processes}
    series = sorted(
        sample_series(viewport, "resources", "pid"), key=lambda one: -one[2]["rss"].max()
    )
    lines = {
        titles.get((host, pid), str(pid)): viewport.line(rows["time"], rows[column])
        for host, pid, rows in sorted(series[:MAX_PROCESSES], key=lambda one: one[:2])
    }
    left_out = len(series) - len(lines)
    note = f"{left_out:,} smaller ones are left out" if left_out else ""
    return lines, dict(zip(lines, SERIES_COLOURS, strict=False)), note
