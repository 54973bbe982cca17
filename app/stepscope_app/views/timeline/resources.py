"""Memory, CPU and GPUs, from the monitor's samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from bokeh import models

from stepscope.store.schema import Columns
from stepscope_app.colours import GREY, VERMILION
from stepscope_app.data import digests
from stepscope_app.data.contents import Has
from stepscope_app.data.grouping import runs, select, sorted_by
from stepscope_app.findings.detectors.resources import gpu_throttle
from stepscope_app.views.base import figures
from stepscope_app.views.base.figures import SERIES_COLOURS
from stepscope_app.views.timeline.findings import range_boxes
from stepscope_app.views.timeline.lane import Lane, Lines, Viewport, coloured, fill_lines, stacked

MAX_PROCESSES = len(SERIES_COLOURS)
# Samples this far outside the range are read too, so that a line enters from the plot's edge.
MARGIN_SECONDS = 5.0
# A GPU under full load meets its power cap by design, so that is not shaded.
_THROTTLE_BITS = sum(gpu_throttle.REASONS) & ~gpu_throttle.POWER_CAP


def _series(viewport: Viewport, table: str, key: str | None) -> Iterator[tuple[str, int, Columns]]:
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


def _process_lines(viewport: Viewport, column: str) -> tuple[Lines, dict[str, str], str]:
    """Returns a line and a colour for each of the largest processes, and a note on the rest."""
    record = viewport.data.record
    titles = {(one.host.name, one.pid): f"{one.label} ({one.pid})" for one in record.processes}
    series = sorted(_series(viewport, "resources", "pid"), key=lambda one: -one[2]["rss"].max())
    lines = {
        titles.get((host, pid), str(pid)): viewport.line(rows["time"], rows[column])
        for host, pid, rows in sorted(series[:MAX_PROCESSES], key=lambda one: one[:2])
    }
    left_out = len(series) - len(lines)
    note = f"{left_out:,} smaller ones are left out" if left_out else ""
    return lines, dict(zip(lines, SERIES_COLOURS, strict=False)), note


def _fit(y_range: Any, highest: float, at_least: float, headroom: float = 1.1) -> None:
    y_range.update(start=0, end=headroom * max(at_least, highest))


class MemoryLane(Lane):
    needs = Has.RESOURCES

    def build(self) -> None:
        self._processes = self.add_lines()
        self.plot.yaxis.formatter = figures.formatter("bytes")
        self._free_range = models.Range1d(start=0, end=1)
        self.plot.extra_y_ranges = {"free": self._free_range}
        right = models.LinearAxis(y_range_name="free", formatter=figures.formatter("bytes"))
        right.ticker = models.BasicTicker(desired_num_ticks=3)
        figures.style_axis(right)
        self.plot.add_layout(right, "right")
        self._free = self.add_lines(y_range_name="free", line_dash="dashed", line_alpha=0.8)

    def draw(self, viewport: Viewport) -> None:
        lines, colours, note = _process_lines(viewport, "rss")
        if not self.show(bool(lines), keeps_heading=True):
            self.set_heading("Memory", note="no samples in this range")
            return
        _fit(self.plot.y_range, fill_lines(self._processes, lines, colours), at_least=1e6)
        free = {
            f"free on {host}": viewport.line(rows["time"], rows["available"])
            for host, _, rows in _series(viewport, "hosts", None)
        }
        max_free = fill_lines(self._free, free, dict.fromkeys(free, GREY))
        _fit(self._free_range, max_free, at_least=1e6, headroom=1.25)
        self.set_heading("Memory", colours | ({"free (right axis)": GREY} if free else {}), note)


class CpuLane(Lane):
    needs = Has.RESOURCES
    height = 44

    def build(self) -> None:
        self._processes = self.add_lines()
        self.plot.yaxis.formatter = figures.formatter("percent")

    def draw(self, viewport: Viewport) -> None:
        lines, colours, _ = _process_lines(viewport, "cpu")
        if self.show(any(len(xs) for xs, _ in lines.values())):
            _fit(self.plot.y_range, fill_lines(self._processes, lines, colours), at_least=100)
            self.set_heading("CPU", colours, "percent of one core")


class GpuLane(Lane):
    needs = Has.RESOURCES
    height = 56

    def build(self) -> None:
        self._throttled = self.add_boxes(0.15)
        self._use = self.add_lines()
        self._memory = self.add_lines(line_dash="dashed")
        self.plot.y_range.update(start=0, end=108)
        self.plot.yaxis.formatter = figures.formatter("percent")

    def draw(self, viewport: Viewport) -> None:
        gpus = list(_series(viewport, "gpus", "gpu"))
        if not self.show(bool(gpus), keeps_heading=True):
            reasons = [event["reason"] for event in viewport.data.record.events("gpu_status")]
            self.set_heading("GPU", note=f"no figures: {reasons[-1]}" if reasons else "no figures")
            return
        use, memory, throttled = {}, {}, []
        for host, number, rows in gpus:
            name = f"GPU {number}" + (f" on {host}" if len(viewport.data.record.hosts) > 1 else "")
            use[name] = viewport.line(rows["time"], rows["utilization"])
            percent_used = 100 * rows["memory_used"] / np.maximum(1, rows["memory_total"])
            memory[name] = viewport.line(rows["time"], percent_used)
            bits = np.nan_to_num(rows["throttle"]).astype(np.int64)
            first, last = runs(bits & _THROTTLE_BITS != 0)
            ranges = pd.DataFrame({"start": rows["time"][first], "end": rows["time"][last]})
            throttled.append(coloured(range_boxes(viewport, ranges, 50, 60), VERMILION))
        colours = dict(zip(use, itertools.cycle(SERIES_COLOURS)))
        fill_lines(self._use, use, colours)
        fill_lines(self._memory, memory, colours)
        figures.fill(self._throttled, stacked(throttled))
        self.set_heading("GPU", {**colours, "throttled": VERMILION}, "use solid, memory dashed")
