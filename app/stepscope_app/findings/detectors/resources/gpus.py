"""The GPUs that matter to a run, for the detectors that look at them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from stepscope.store.layout import Host
from stepscope_app.data.run_data import RunData


class Gpu(NamedTuple):
    host: Host
    number: int
    name: str
    samples: pd.DataFrame


def gpu_name(data: RunData, host: Host, number: int) -> str:
    events = data.record.events("gpu")
    model = next((one["name"] for one in events if (one["host"], one["gpu"]) == (host, number)), "")
    name = f"GPU {number} ({model})" if model else f"GPU {number}"
    return f"{name} on {host.name}" if len(data.record.hosts) > 1 else name


def used_gpus(data: RunData) -> Iterator[Gpu]:
    """Yields the GPUs that list a process of the run, or all if none does, as in a container."""
    for host in data.record.hosts.values():
        pids = [process.pid for process in data.record.processes if process.host == host]
        users = data.host_samples("gpu_processes", host)
        used = users["gpu"][users["pid"].isin(pids)].unique()
        for number, rows in data.host_samples("gpus", host).groupby("gpu"):
            if number in used or not len(used):
                yield Gpu(host, int(number), gpu_name(data, host, int(number)), rows)
