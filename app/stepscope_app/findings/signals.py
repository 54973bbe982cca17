"""Every signal of a run in one shape, so that any two sets of moments can be compared on it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from stepscope.store import schema
from stepscope.store.schema import Array
from stepscope.store.streams import Stream
from stepscope_app.findings import spans
from stepscope_app.runs import event_tables
from stepscope_app.runs.data import RunData
from stepscope_app.runs.grouping import concatenate

LENGTH = "length"  # something that happens and takes time: a window has the longest of them
COUNT = "count"  # something that happens: a window has their number
LEVEL = "level"  # something that is sampled: a window has the mean, or the last sample before it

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
        result: Array
        if self.sort == COUNT:
            result = (last - first).astype(float)
        elif self.sort == LENGTH:
            edges = np.stack([first, last], axis=1).ravel()
            result = np.where(
                last > first, np.maximum.reduceat(np.append(self.values, 0.0), edges)[::2], 0.0
            )
        else:
            sums = np.concatenate([[0.0], np.cumsum(self.values - self.values[0])])
            inside = self.values[0] + (sums[last] - sums[first]) / np.maximum(1, last - first)
            before = np.where(first > 0, self.values[first - 1], np.nan)
            result = np.where(last > first, inside, before)
        return result


def signals_around(
    data: RunData, stream: Stream, ranges: list[tuple[float, float]]
) -> list[Signal]:
    """The signals of a stream's host. Those with a row for each step are read in `ranges` only."""
    found = [*_recorded(data, stream, ranges), *_events(data, stream), *_sampled(data, stream)]
    return [signal for signal in found if len(signal.times)]


def _recorded(data: RunData, stream: Stream, ranges: list[tuple[float, float]]) -> list[Signal]:
    rows = pd.DataFrame(concatenate([data.rows("signals", start, end) for start, end in ranges]))
    rows = rows.drop_duplicates(["source", "time", "name"])
    # What a parent does shows in its workers' frames too, but not what their siblings do.
    related = [
        source
        for source, (_, by) in data.writers().items()
        if by is not None and (by is stream.process or by.leads or by.pid == stream.process.parent)
    ]
    rows = rows[rows["source"].isin(related)].assign(
        end=lambda rows: (rows["time"] + rows["duration"]) / 1e9
    )
    found = []
    for (kind, name), own in rows.sort_values("end").groupby(["kind", "name"]):
        text = data.record.names.get(name, "?")
        times, seconds = own["end"].to_numpy(), own["duration"].to_numpy() / 1e9
        if kind == schema.METRIC:
            values = own["value"].to_numpy()
            known = np.abs(values) < 1e100
            found.append(
                Signal(
                    f"metric:{text}",
                    f"the logged {text}",
                    LEVEL,
                    times[known],
                    values[known],
                    may_be_lower=True,
                )
            )
        elif kind == schema.GC:
            found.append(Signal("gc", "a garbage collection", LENGTH, times, seconds, "s"))
        else:
            noun = f"{'an' if text[:1].lower() in 'aeiou' else 'a'} {text}"
            found.append(Signal(f"phase:{text}", noun, LENGTH, times, seconds, "s", 0.002))
    return found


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
    for template in templates.value_counts().index[:50]:
        rows = lines[templates == template]
        found.append(
            _instants(
                "console", f'the console line "{rows["text"].iloc[0].strip()[:80]}"', rows["time"]
            )
        )
    return found


def _instants(name: str, noun: str, times: pd.Series) -> Signal:
    return Signal(name, noun, COUNT, times.to_numpy(float), np.ones(len(times)))


def _sampled(data: RunData, stream: Stream) -> list[Signal]:
    host = stream.process.host

    def level(
        name: str, noun: str, rows: pd.DataFrame, column: str, unit: str, least: float
    ) -> Signal:
        rows = rows[rows[column].notna()]
        return Signal(
            name, noun, LEVEL, rows["time"].to_numpy(), rows[column].to_numpy(float), unit, least
        )

    found = []
    for process, rows in data.process_samples().items():
        if process.host == host and len(rows) >= 10:
            found.append(
                level("memory", f"the memory of {spans.who(process)}", rows, "rss", "bytes", 10e6)
            )
            found.append(level("cpu", f"the CPU use of {spans.who(process)}", rows, "cpu", "%", 30))
    hosts, gpus = (
        rows[rows["host"] == host.name] for rows in (data.samples("hosts"), data.samples("gpus"))
    )
    hosts = hosts.assign(used=hosts["total"] - hosts["available"])
    found.append(
        level("memory", f"the memory in use on {host.name}", hosts, "used", "bytes", 200e6)
    )
    found.append(level("cpu", f"the CPU use of {host.name}", hosts, "cpu", "%", 30))
    for gpu, rows in gpus.groupby("gpu"):
        found.append(
            level("gpu_memory", f"the memory of GPU {gpu}", rows, "memory_used", "bytes", 50e6)
        )
    return found
