"""Every signal of a run in one shape, so that any two sets of moments can be compared on it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope.runinfo.streams import Stream
from stepscope.store import schema
from stepscope.store.layout import Host
from stepscope.store.schema import Array
from stepscope_app.data import event_tables
from stepscope_app.data.grouping import concatenate
from stepscope_app.data.run_data import RunData, until_refresh

LENGTH = "length"  # something that happens and takes time: a window has the longest of them
COUNT = "count"  # something that happens: a window has their number
LEVEL = "level"  # something that is sampled: a window has the median, or the sample before it

MAX_CONSOLE_LINES = 50
# Differences that are worth a sentence: seconds, percent of a core, and bytes.
MIN_WAIT = 0.002
MIN_CPU = 30
MIN_PROCESS_MEMORY, MIN_GPU_MEMORY, MIN_HOST_MEMORY = 10e6, 50e6, 200e6

_VARIES = re.compile(r"0x[0-9a-fA-F]+|-?\d+(\.\d+)?")
_EVENT_NOUNS = {
    "fork": "a fork",
    "env_opened": "the opening of an env",
    "env_closed": "the closing of an env",
}


@dataclass(frozen=True)
class Signal:
    name: str
    noun: str
    sort: str
    times: Array
    values: Array
    unit: str = ""
    least_difference: float = 0.0  # that is worth a sentence
    may_be_lower: bool = False

    def over(self, starts: Array, ends: Array) -> Array:
        """Its value in each window; NaN where it is not known."""
        first, last = (
            np.searchsorted(self.times, starts),
            np.searchsorted(self.times, ends, "right"),
        )
        windows = zip(first.tolist(), last.tolist(), strict=True)
        if self.sort == COUNT:
            return np.array(last - first, float)
        if self.sort == LENGTH:
            return np.array([self.values[a:b].max() if b > a else 0.0 for a, b in windows])
        levels = np.where(last > 0, self.values[last - 1], np.nan)
        for window in np.flatnonzero(last - first > 1):
            levels[window] = np.median(self.values[first[window] : last[window]])
        return levels


def signals_around(
    data: RunData, stream: Stream, ranges: list[tuple[float, float]]
) -> list[Signal]:
    """The signals of a stream's host. Those with a row for each step are read in `ranges` only."""
    host = stream.process.host
    found = [*_recorded(data, stream, ranges), *_events(data, stream), *_sampled(data, host)]
    return [signal for signal in found if len(signal.times)]


def _recorded(data: RunData, stream: Stream, ranges: list[tuple[float, float]]) -> list[Signal]:
    """Phases, logged values and garbage collections."""
    rows = pd.DataFrame(concatenate([data.rows("signals", start, end) for start, end in ranges]))
    rows = rows.drop_duplicates(["source", "time", "name"])
    # What a parent does shows in its workers' frames too, but not what their siblings do.
    related = [
        source
        for source, (_, by) in data.writers().items()
        if by is not None and (by is stream.process or by.leads or by.pid == stream.process.parent)
    ]
    rows = rows.assign(end=(rows["time"] + rows["duration"]) / 1e9)[rows["source"].isin(related)]
    return [
        _of_rows(kind, data.record.names.get(name, "?"), own)
        for (kind, name), own in rows.sort_values("end").groupby(["kind", "name"])
    ]


def _of_rows(kind: int, name: str, rows: pd.DataFrame) -> Signal:
    if kind == schema.METRIC:
        rows = rows[rows["value"].abs() < 1e100]
        times, values = rows["end"].to_numpy(), rows["value"].to_numpy()
        return Signal(
            f"metric:{name}", f"the logged {name}", LEVEL, times, values, may_be_lower=True
        )
    times, seconds = rows["end"].to_numpy(), rows["duration"].to_numpy() / 1e9
    if kind == schema.GC:
        return Signal("gc", "a garbage collection", LENGTH, times, seconds, "s")
    noun = f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"
    return Signal(f"phase:{name}", noun, LENGTH, times, seconds, "s", MIN_WAIT)


@until_refresh
def _events(data: RunData, stream: Stream) -> list[Signal]:
    events = event_tables.events(data)
    events = events[
        (events["host"] == stream.process.host.name) & (events["time"] > stream.opened + 1e-6)
    ]
    found = [
        _instants(kind, noun, events["time"][events["kind"] == kind])
        for kind, noun in _EVENT_NOUNS.items()
    ]
    marks = events[events["kind"] == "mark"]
    lines = event_tables.console(data)
    lines = lines[lines["host"] == stream.process.host.name]
    for _, rows in marks.groupby(marks["text"].str.replace(_VARIES, "#", regex=True)):
        text = rows["text"].iloc[0]
        found.append(_instants(f"mark:{text}", f"the mark {text}", rows["time"]))
    templates = lines["text"].str.replace(_VARIES, "#", regex=True)
    for template in templates.value_counts().index[:MAX_CONSOLE_LINES]:
        rows = lines[templates == template]
        found.append(
            _instants(
                "console", f'the console line "{rows["text"].iloc[0].strip()[:80]}"', rows["time"]
            )
        )
    return found


def _instants(name: str, noun: str, times: pd.Series) -> Signal:
    return Signal(name, noun, COUNT, times.to_numpy(float), np.ones(len(times)))


@until_refresh
def _sampled(data: RunData, host: Host) -> list[Signal]:
    found = []
    for process, rows in data.process_samples().items():
        if process.host == host and len(rows) > 2:
            found.append(_memory(process.title, rows, "rss", MIN_PROCESS_MEMORY))
            found.append(_cpu(process.title, rows))
    hosts, gpus = (
        rows[rows["host"] == host.name] for rows in (data.samples("hosts"), data.samples("gpus"))
    )
    hosts = hosts.assign(used=hosts["total"] - hosts["available"])
    found += [_memory(host.name, hosts, "used", MIN_HOST_MEMORY), _cpu(host.name, hosts)]
    for gpu, rows in gpus.groupby("gpu"):
        found.append(_memory(f"GPU {gpu}", rows, "memory_used", MIN_GPU_MEMORY, "gpu_memory"))
    return found


def _memory(
    owner: str, rows: pd.DataFrame, column: str, least: float, name: str = "memory"
) -> Signal:
    return Signal(name, f"the memory of {owner}", LEVEL, *_known(rows, column), "bytes", least)


def _cpu(owner: str, rows: pd.DataFrame) -> Signal:
    return Signal("cpu", f"the CPU use of {owner}", LEVEL, *_known(rows, "cpu"), "%", MIN_CPU)


def _known(rows: pd.DataFrame, column: str) -> tuple[Array, Array]:
    times, values = rows["time"].to_numpy(), rows[column].to_numpy(float)
    return times[~np.isnan(values)], values[~np.isnan(values)]
