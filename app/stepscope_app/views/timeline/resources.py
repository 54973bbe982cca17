"""Memory, CPU and GPUs, from the monitor's samples."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd
from bokeh import models

from stepscope_app.colours import GREY, VERMILION
from stepscope_app.data.contents import Has
from stepscope_app.data.grouping import runs
from stepscope_app.findings.detectors.resources import gpu_throttle
from stepscope_app.plots import style
from stepscope_app.plots.binning.samples import process_lines, sample_series
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.plots.style import SERIES_COLOURS
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.findings import range_boxes
from stepscope_app.views.timeline.lane import Lane, coloured, fill_lines

# A GPU under full load meets its power cap by design, so that is not shaded.
_THROTTLE_BITS = sum(gpu_throttle.REASONS) & ~gpu_throttle.POWER_CAP


def _fit(y_range: Any, highest: float, at_least: float, headroom: float = 1.1) -> None:
    y_range.update(start=0, end=headroom * max(at_least, highest))


class MemoryLane(Lane):
    needs = Has.RESOURCES

    def build(self) -> None:
        self._processes = self.add_lines()
        self.plot.yaxis.formatter = style.formatter("bytes")
        self._free_range = models.Range1d(start=0, end=1)
        self.plot.extra_y_ranges = {"free": self._free_range}
        right = models.LinearAxis(y_range_name="free", formatter=style.formatter("bytes"))
        right.ticker = models.BasicTicker(desired_num_ticks=3)
        style.style_axis(right)
        self.plot.add_layout(right, "right")
        self._free = self.add_lines(y_range_name="free", line_dash="dashed", line_alpha=0.8)

    def draw(self, viewport: Viewport) -> None:
        lines, colours, note = process_lines(viewport, "rss")
        if not self.show(bool(lines), keeps_heading=True):
            self.set_heading("Memory", note="no samples in this range")
            return
        _fit(self.plot.y_range, fill_lines(self._processes, lines, colours), at_least=1e6)
        free = {
            f"free on {host}": viewport.line(rows["time"], rows["available"])
            for host, _, rows in sample_series(viewport, "hosts", None)
        }
        max_free = fill_lines(self._free, free, dict.fromkeys(free, GREY))
        _fit(self._free_range, max_free, at_least=1e6, headroom=1.25)
        self.set_heading("Memory", colours | ({"free (right axis)": GREY} if free else {}), note)


class CpuLane(Lane):
    needs = Has.RESOURCES
    height = 44

    def build(self) -> None:
        self._processes = self.add_lines()
        self.plot.yaxis.formatter = style.formatter("percent")

    def draw(self, viewport: Viewport) -> None:
        lines, colours, _ = process_lines(viewport, "cpu")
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
        self.plot.yaxis.formatter = style.formatter("percent")

    def draw(self, viewport: Viewport) -> None:
        gpus = list(sample_series(viewport, "gpus", "gpu"))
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
