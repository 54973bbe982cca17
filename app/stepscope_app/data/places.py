"""From a moment to the episode and step that a process was at."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepscope.runinfo.processes import Process
from stepscope.runinfo.streams import Stream
from stepscope.store.clocks import ROUNDING_SECONDS
from stepscope.store.layout import Host
from stepscope.store.schema import Columns
from stepscope_app.data import digests
from stepscope_app.data.grouping import select
from stepscope_app.data.run_data import RunData, until_refresh


class Place(NamedTuple):
    stream: Stream
    episode: int
    step: int
    time: float


def stream_of(data: RunData, process: Process | None, host: Host | None = None) -> Stream | None:
    """The process's busiest stream; failing that, the host's."""
    for is_wanted in (
        lambda stream: stream.process is process,
        lambda stream: host in (None, stream.process.host),
    ):
        found = next(filter(is_wanted, _busiest_first(data)), None)
        if found is not None:
            return found
    return None


def call_at(data: RunData, stream: Stream, moment: float) -> Columns | None:
    """The stream's last call that began by then, as columns of one row; else its first."""
    progress = data.table(digests.PROGRESS)
    knots = progress["time"].to_numpy()[progress["source"].to_numpy() == stream.source]
    if not len(knots):
        return None
    position = int(np.searchsorted(knots, moment))
    start, end = knots[max(0, position - 2)], knots[min(position, len(knots) - 1)]
    rows = data.rows("calls", min(start, moment), end, stream.source)
    own = np.flatnonzero(rows["stream"] == stream.id)
    if not len(own):
        return None
    row = own[max(0, int(np.searchsorted(rows["time"][own] / 1e9, moment + ROUNDING_SECONDS)) - 1)]
    return select(rows, slice(row, row + 1))


def place_at(data: RunData, stream: Stream | None, moment: float) -> Place | None:
    call = None if stream is None else call_at(data, stream, moment)
    if stream is None or call is None:
        return None
    return Place(stream, call["episode"].item(), call["step"].item(), call["time"].item() / 1e9)


@until_refresh
def _busiest_first(data: RunData) -> list[Stream]:
    steps = data.table(digests.PROGRESS).groupby("source")["steps"].sum().to_dict()
    streams = [
        one for one in data.record.streams.values() if one.has_step_rows and not one.is_hidden
    ]
    return sorted(streams, key=lambda stream: -steps.get(stream.source, 0))
