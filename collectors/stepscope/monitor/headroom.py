"""How much memory and CPU the run may still use: the host's, or less inside a container."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from stepscope import system


class Memory(NamedTuple):
    available: int
    total: int
    swap: int


class Headroom:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` is where /proc and /sys are found."""
        self._root = root
        self._memory_groups = self._groups("memory") if system.LINUX else []

    def memory(self) -> Memory:
        host = psutil.virtual_memory()
        available, total = host.available, host.total
        for group in self._memory_groups:
            limit = _first_number(group / "memory.max", group / "memory.limit_in_bytes")
            used = _first_number(group / "memory.current", group / "memory.usage_in_bytes")
            if limit is not None and used is not None and limit < host.total:
                # The kernel drops idle file pages before it kills anything.
                stat = _counters(group / "memory.stat")
                prefix = "total_" if "total_inactive_file" in stat else ""
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                available, total = min(available, max(0, limit - used + cache)), min(total, limit)
        swap = -1
        with contextlib.suppress(Exception):
            swap = psutil.swap_memory().used
        return Memory(available, total, swap)

    def oom_kills(self) -> int | None:
        """The kernel's count of out-of-memory kills, in the nearest group that keeps one."""
        files = [
            group / name
            for group in self._memory_groups[:1]
            for name in ("memory.events", "memory.oom_control")
        ]
        for path in [*files, self._root / "proc/vmstat"] if system.LINUX else []:
            count = _counters(path).get("oom_kill")
            if count is not None:
                return count
        return None

    def cores(self) -> float:
        if not system.LINUX:
            return float(os.cpu_count() or 1)
        cores = float(len(os.sched_getaffinity(0)))
        for group in self._groups("cpu"):
            with contextlib.suppress(OSError, ValueError):
                if (group / "cpu.max").exists():
                    quota, period = (group / "cpu.max").read_text().split()
                else:
                    quota = (group / "cpu.cfs_quota_us").read_text()
                    period = (group / "cpu.cfs_period_us").read_text()
                if int(quota) > 0:
                    cores = min(cores, int(quota) / int(period))
        return cores

    def _groups(self, controller: str) -> list[Path]:
        """This process's control group and those above it, nearest first."""
        try:
            lines = (self._root / "proc/self/cgroup").read_text().splitlines()
        except OSError:
            return []
        entries = [line.split(":", 2) for line in lines if line.count(":") >= 2]
        mount = self._root / "sys/fs/cgroup"
        version_1 = [path for _, names, path in entries if controller in names.split(",")]
        paths = version_1 or [path for _, names, path in entries if not names]
        if not paths:
            return []
        relative = Path(paths[0].lstrip("/"))
        base = mount / controller if version_1 else mount
        return [base / part for part in (relative, *relative.parents) if (base / part).is_dir()]


def _first_number(*paths: Path) -> int | None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            return int(path.read_text())
    return None


def _counters(path: Path) -> dict[str, int]:
    try:
        pairs = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}
