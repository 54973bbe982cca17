"""How long each call took, and where the time went."""

from __future__ import annotations

import numpy as np

from stepscope import words
from stepscope.store import schema
from stepscope.store.schema import Array, Columns
from stepscope_app.data import digests, time_split
from stepscope_app.data.contents import Has
from stepscope_app.data.digests import timing
from stepscope_app.data.grouping import begins_group, select
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.lane import Lane, Scene, coloured, stacked

_CALL_TIMERS = {schema.STEP: timing.STEP, schema.RESET: timing.RESET, schema.RENDER: timing.RENDER}
_FIELDS = ("source", "timer", "start", "end", "low", "high", "total")
MAX_PHASES = 4
SHARE_COLUMNS = 200
MIN_SECONDS = 1e-7


def waits(scene: Scene) -> Columns:
    if "waits" not in scene.shared:
        scene.shared["waits"] = _read_waits(scene)
    return scene.shared["waits"]


def _read_waits(scene: Scene) -> Columns:
    """Calls, gaps and phases in sight: each by itself when close, else in the digests' bins."""
    data = scene.data
    if data.has(Has.ITERATIONS):
        return _imported_waits(scene)
    if not scene.is_close:
        parts = [
            scene.call_bins,
            scene.visible(data.digest(digests.PHASE_BINS, scene.start, scene.end)),
        ]
        return stacked([{name: part[name] for name in _FIELDS} for part in parts])
    calls = data.rows("calls", scene.start, scene.end)
    calls = select(calls, begins_group(calls["time"], calls["duration"]))
    sources = calls["stream"] >> schema.MEMBER_BITS << schema.MEMBER_BITS
    starts, seconds = calls["time"] / 1e9, calls["duration"] / 1e9
    is_timed = calls["flags"] & schema.NO_DURATION == 0
    parts = [
        _singly(
            sources,
            np.full(len(starts), timer),
            starts,
            seconds,
            is_timed & (calls["kind"] == kind),
        )
        for kind, timer in _CALL_TIMERS.items()
    ]
    gaps = calls["gap"] / 1e9
    parts.append(_singly(sources, np.full(len(starts), timing.GAP), starts - gaps, gaps, gaps >= 0))
    phases = data.rows("signals", scene.start, scene.end)
    is_phase = phases["kind"] == schema.PHASE
    parts.append(
        _singly(
            phases["source"],
            phases["name"].astype(np.int64),
            phases["time"] / 1e9,
            phases["duration"] / 1e9,
            is_phase,
        )
    )
    return stacked(parts)


def _imported_waits(scene: Scene) -> Columns:
    """Iterations and their parts; failing those, episodes. No call of such a run is timed."""
    bins = scene.visible(scene.data.digest(digests.PHASE_BINS, scene.start, scene.end))
    if len(bins["start"]):
        return {name: bins[name] for name in _FIELDS}
    rows = scene.visible(scene.data.digest(digests.STORED_EPISODES, scene.start, scene.end))
    timers, seconds = np.full(len(rows["start"]), timing.EPISODE), rows["end"] - rows["start"]
    return _singly(rows["stream"], timers, rows["start"], seconds, seconds > 0)


def _singly(sources: Array, timers: Array, starts: Array, seconds: Array, wanted: Array) -> Columns:
    values = (sources, timers, starts, starts + seconds, seconds, seconds, seconds)
    return select(dict(zip(_FIELDS, values, strict=True)), wanted)


def _by_name(scene: Scene, rows: Columns) -> dict[str, Columns]:
    """The waits of each kind. Of the phases, only those that take the most time."""
    timers, index = np.unique(rows["timer"], return_inverse=True)
    totals = np.bincount(index, rows["total"], len(timers))
    phases = [
        timer for timer in timers[np.argsort(-totals)].tolist() if timer > timing.LAST_BUILTIN_TIMER
    ]
    names: dict[str, list[int]] = {}
    for timer in [*timers[timers < timing.GC].tolist(), *phases[:MAX_PHASES]]:
        names.setdefault(scene.data.timer_name(timer).removeprefix("phase:"), []).append(timer)
    return {name: select(rows, np.isin(rows["timer"], own)) for name, own in names.items()}


class LatencyLane(Lane):
    height = 104
    y_axis_type = "log"

    def build(self) -> None:
        self._bands = self.add_boxes(0.15)
        self._peaks = figures.source("x", "until", "y", "colour", "text")
        self.plot.segment(
            "x", "y", "until", "y", source=self._peaks, color="colour", line_width=1.5
        )
        dots = self.plot.scatter(
            "x", "y", source=self._peaks, color="colour", size=3, line_color=None
        )
        figures.add_tooltip(self.plot, dots)
        self.plot.yaxis.formatter = figures.formatter("seconds")
        self.plot.yaxis[0].ticker.desired_num_ticks = 4

    def draw(self, scene: Scene) -> None:
        by_name = _by_name(scene, waits(scene))
        if not self.show(
            bool(by_name) or bool(scene.data.record.streams and scene.data.has(Has.STEPS))
        ):
            return
        # The legend names the whole after its parts.
        colours = figures.wait_colours(
            scene.data, sorted(by_name, key=lambda name: name == "iteration")
        )
        self.set_heading("Latency", colours, "shortest to longest")
        bands, peaks = [], []
        for name in sorted(by_name, key=lambda name: (name != "gap", name == "step")):
            rows = by_name[name]
            band = scene.band(
                rows["start"],
                rows["end"],
                np.maximum(rows["low"], MIN_SECONDS),
                np.maximum(rows["high"], MIN_SECONDS),
            )
            bands.append(
                coloured(
                    {**band, "right": band["left" if scene.is_close else "right"]}, colours[name]
                )
            )
            texts = np.array(
                [f"{name}: {words.duration(top)}" for top in band["top"].tolist()], object
            )
            peaks.append(
                {
                    "x": band["left"],
                    "until": band["right"],
                    "y": band["top"],
                    "colour": bands[-1]["colour"],
                    "text": texts,
                }
            )
        boxes = stacked(bands)
        figures.fill(self._bands, boxes)
        figures.fill(self._peaks, stacked(peaks))
        if boxes and len(boxes["top"]):
            low, high = boxes["bottom"].min() / 1.5, boxes["top"].max() * 2
            self.plot.y_range.update(start=min(low, high / 200), end=high)


class TimeSplitLane(Lane):
    height = 36

    def build(self) -> None:
        self._shares = figures.source("left", "right", "bottom", "top", "colour")
        self.plot.quad(
            "left",
            "right",
            "top",
            "bottom",
            source=self._shares,
            color="colour",
        )
        self.plot.y_range.update(start=0, end=100)
        self.plot.yaxis.ticker = [0, 100]
        self.plot.yaxis.formatter = figures.formatter("percent")

    def draw(self, scene: Scene) -> None:
        rows = waits(scene)
        counted = [
            *_CALL_TIMERS.values(),
            timing.STEP_WITH_RESET,
            *time_split.phases_between_calls(scene.data),
        ]
        by_name = _by_name(scene, select(rows, np.isin(rows["timer"], counted)))
        if not self.show(bool(by_name)):
            return
        edges = np.linspace(scene.edges[0], scene.edges[-1], SHARE_COLUMNS + 1)
        times = np.array([scene.axis.time(x) for x in edges])
        spent = {name: _seconds_in(own, times) for name, own in by_name.items()}
        total = np.maximum(_process_seconds(scene, rows, times), sum(spent.values()))
        spent["other"] = total - sum(spent.values())
        colours = figures.wait_colours(scene.data, list(spent))
        self.set_heading("Time split", colours)
        bottom, parts = np.zeros(SHARE_COLUMNS), []
        for name, seconds in spent.items():
            top = bottom + 100 * seconds / np.maximum(total, 1e-12)
            boxes = {"left": edges[:-1], "right": edges[1:], "bottom": bottom, "top": top}
            parts.append(coloured(select(boxes, top > bottom + 0.1), colours[name]))
            bottom = top
        figures.fill(self._shares, stacked(parts))


def _seconds_in(rows: Columns, times: Array) -> Array:
    """Between each two times. A bin's total is spread evenly from its start to its end."""
    origin = times[0]
    starts, ends = (
        rows["start"] - origin,
        np.maximum(rows["end"] - origin, rows["start"] - origin + 1e-7),
    )
    rates = rows["total"] / (ends - starts)
    moments = np.concatenate([starts, ends])
    order = np.argsort(moments, kind="stable")
    busy = np.cumsum(np.concatenate([rates, -rates])[order])
    spent = np.concatenate([[0], np.cumsum(busy[:-1] * np.diff(moments[order]))])
    seconds: Array = np.maximum(np.diff(np.interp(times - origin, moments[order], spent)), 0)
    return seconds


def _process_seconds(scene: Scene, rows: Columns, times: Array) -> Array:
    """The time between each two times, once for each process that was at work then."""
    lives: dict[object, tuple[float, float]] = {}
    for source in np.unique(rows["source"][rows["timer"] != timing.GC]).tolist():
        process, own = scene.data.writers()[source][1], rows["source"] == source
        start, end = lives.get(process, (np.inf, -np.inf))
        lives[process] = min(start, rows["start"][own].min()), max(end, rows["end"][own].max())
    seconds: Array = np.sum([np.diff(np.clip(times, *life)) for life in lives.values()], axis=0)
    return seconds
