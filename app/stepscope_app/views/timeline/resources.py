"""Memory, CPU and GPUs, from the monitor's samples."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from bokeh import models

from stepscope.store.schema import Array, Columns
from stepscope_app.colours import GREY, VERMILION
from stepscope_app.data import digests
from stepscope_app.data.contents import Has
from stepscope_app.data.grouping import runs, select, sorted_by
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.findings import marks
from stepscope_app.views.timeline.lane import Lane, Scene, coloured, fill_lines, stacked

MAX_PROCESSES = len(figures.SERIES_COLOURS)
# Seconds. A line enters from the last sample before the range.
REACH = 5.0
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80

Lines = dict[str, tuple[Array, Array]]


def _series(scene: Scene, table: str, key: str | None) -> Iterator[tuple[str, int, Columns]]:
    """The samples in sight of each host and each value of `key`, in order of time."""
    samples = scene.data.digest(digests.SAMPLES[table], scene.start - REACH, scene.end + REACH)
    writers = scene.data.writers()
    for host in scene.data.record.hosts.values():
        sources = [source for source, (at, _) in writers.items() if at == host]
        own = select(samples, np.isin(samples["source"], sources))
        values = own[key] if key else np.zeros(len(own["time"]), int)
        for value, rows in pd.Series(values).groupby(values).indices.items():
            yield host.name, int(value), sorted_by(select(own, rows), "time")


def _process_lines(scene: Scene, column: str) -> tuple[Lines, dict[str, str], str]:
    """Of the largest processes, their colours, and a note on the rest."""
    record = scene.data.record
    titles = {(one.host.name, one.pid): f"{one.label} ({one.pid})" for one in record.processes}
    series = sorted(_series(scene, "resources", "pid"), key=lambda one: -one[2]["rss"].max())
    lines = {
        titles.get((host, pid), str(pid)): scene.line(rows["time"], rows[column].astype(float))
        for host, pid, rows in sorted(series[:MAX_PROCESSES], key=lambda one: one[:2])
    }
    note = (
        f"{len(series) - len(lines):,} smaller ones are left out"
        if len(series) > len(lines)
        else ""
    )
    return lines, dict(zip(lines, figures.SERIES_COLOURS, strict=False)), note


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

    def draw(self, scene: Scene) -> None:
        lines, colours, note = _process_lines(scene, "rss")
        if not self.show(bool(lines), keeps_heading=True):
            self.set_heading("Memory", note="no samples in this range")
            return
        self.plot.y_range.update(
            start=0, end=1.1 * max(1e6, fill_lines(self._processes, lines, colours))
        )
        free = {
            f"free on {host}": scene.line(rows["time"], rows["available"].astype(float))
            for host, _, rows in _series(scene, "hosts", None)
        }
        self._free_range.end = 1.25 * max(
            1e6, fill_lines(self._free, free, dict.fromkeys(free, GREY))
        )
        self.set_heading("Memory", colours | ({"free (right axis)": GREY} if free else {}), note)


class CpuLane(Lane):
    needs = Has.RESOURCES
    height = 44

    def build(self) -> None:
        self._processes = self.add_lines()
        self.plot.yaxis.formatter = figures.formatter("percent")

    def draw(self, scene: Scene) -> None:
        lines, colours, _ = _process_lines(scene, "cpu")
        if self.show(any(len(xs) for xs, _ in lines.values())):
            self.plot.y_range.update(
                start=0, end=1.1 * max(100, fill_lines(self._processes, lines, colours))
            )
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

    def draw(self, scene: Scene) -> None:
        gpus = list(_series(scene, "gpus", "gpu"))
        if not self.show(bool(gpus), keeps_heading=True):
            reasons = [event["reason"] for event in scene.data.record.events("gpu_status")]
            self.set_heading("GPU", note=f"no figures: {reasons[-1]}" if reasons else "no figures")
            return
        use, memory, throttled = {}, {}, []
        for host, number, rows in gpus:
            name = f"GPU {number}" + (f" on {host}" if len(scene.data.record.hosts) > 1 else "")
            use[name] = scene.line(rows["time"], rows["utilization"].astype(float))
            memory[name] = scene.line(
                rows["time"], 100 * rows["memory_used"] / np.maximum(1, rows["memory_total"])
            )
            is_slowed = np.nan_to_num(rows["throttle"]).astype(np.int64) & _THROTTLED != 0
            first, last = runs(is_slowed, np.arange(len(is_slowed)) == 0)
            spans = pd.DataFrame({"start": rows["time"][first], "end": rows["time"][last]})
            throttled.append(coloured(marks(scene, spans, 50, 60), VERMILION))
        colours = {
            name: figures.SERIES_COLOURS[index % MAX_PROCESSES] for index, name in enumerate(use)
        }
        fill_lines(self._use, use, colours)
        fill_lines(self._memory, memory, colours)
        figures.fill(self._throttled, stacked(throttled))
        self.set_heading("GPU", {**colours, "throttled": VERMILION}, "use solid, memory dashed")
