"""GPU memory that keeps growing, or is nearly used up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope.store.processes import Process
from stepscope_app.findings import spans, trends
from stepscope_app.findings.gpus import Gpu, used_gpus
from stepscope_app.findings.model import INFO, WARNING, Finding
from stepscope_app.runs.data import RunData

GROWTH_ADVICE = "Look for tensors that are kept with their graph, and for renderers that are made anew and not closed."
FULL_ADVICE = "Frameworks that reserve the whole GPU leave nothing for a renderer. Limit their share, or use fewer envs."


@dataclass(frozen=True)
class Limits:
    # Bytes. Caching allocators grow by less once they are warm.
    least_bytes: float = 200e6
    full_share: float = 0.95


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    for gpu in used_gpus(data):
        times, used = trends.while_working(data, gpu.samples, "memory_used")
        total = gpu.samples["memory_total"].max()
        growth = trends.steady_growth(times, used, limits.least_bytes)
        is_full = used >= limits.full_share * total
        if growth is not None:
            process = _growing_process(data, gpu, limits)
            steps, resets, _ = trends.work_during(
                data, process or data.record.processes[0], growth.start, growth.end
            )
            count, unit = (resets, "reset") if resets >= 3 else (steps, "step")
            rate = (
                f"{words.size(growth.amount / count)} a {unit}"
                if count
                else f"{words.size(60 * growth.rate)} a minute"
            )
            left = max(0.0, total - growth.level) / growth.rate
            summary = f"The memory of {gpu.name} grows by {rate}" + (
                f", in {spans.who(process)}" if process else ""
            )
            summary += (
                f". At this rate it runs out in {words.duration(left)}."
                if np.isfinite(total)
                else "."
            )
            occurrence = spans.at_moment(data, growth.start, growth.end, process, gpu.host)
            yield Finding(
                "gpu_memory",
                WARNING,
                summary,
                GROWTH_ADVICE,
                [occurrence],
                {"bytes_per_second": growth.rate, "seconds_left": left},
            )
        elif is_full.any():
            occurrence = spans.at_moment(data, times[is_full][0], times[is_full][-1], host=gpu.host)
            summary = f"The memory of {gpu.name} is nearly used up: {words.size(used.max())} of {words.size(total)}, first {spans.when(data, occurrence)}."
            # Full from the start, it was reserved on purpose.
            severity = (
                INFO
                if is_full[: max(1, len(used) // 5)].any() and used.max() < 0.99 * total
                else WARNING
            )
            yield Finding(
                "gpu_memory",
                severity,
                summary,
                FULL_ADVICE,
                [occurrence],
                {"used": used.max(), "total": total},
            )


def _growing_process(data: RunData, gpu: Gpu, limits: Limits) -> Process | None:
    users = data.samples("gpu_processes")
    for pid, rows in users[(users["host"] == gpu.host.name) & (users["gpu"] == gpu.number)].groupby(
        "pid"
    ):
        if trends.steady_growth(
            *trends.while_working(data, rows, "memory"), limits.least_bytes / 2
        ):
            return data.record.process_at(gpu.host, int(pid), rows["time"].iloc[-1])
    return None
