"""The monitor process: one for each run and host."""

from __future__ import annotations

import os
import signal
from pathlib import Path

from stepscope.monitor.headroom import Headroom
from stepscope.monitor.launch import passed_descriptors
from stepscope.monitor.loop import Monitor
from stepscope.store.layout import Host


def main(arguments: list[str]) -> None:
    (host_folder, first_pid), descriptors = passed_descriptors(arguments)
    # A scheduler signals every process of a job, and the monitor must see the others go.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host = Host.read(Path(host_folder))
    Monitor(host, int(first_pid), next(iter(descriptors), None), Headroom()).run()
    os._exit(0)  # A thread may hang in NVML.
