"""A process that was killed or ended from outside, or that vanished."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope import words
from stepscope_app.findings import failures
from stepscope_app.findings.model import Finding
from stepscope_app.runs.data import RunData

ADVICE = {
    "out_of_memory": "Use fewer envs or smaller buffers, or ask for more memory. The kernel's log names its victim.",
    "killed": "SIGKILL comes from a user, a scheduler's limit, or a supervisor such as Ray's memory monitor.",
    "terminated": "Schedulers send SIGTERM at a time limit or on pre-emption, and a closed terminal sends SIGHUP.",
    "unknown": "It was probably killed, or its machine went down. Under `stepscope run` the signal is always known.",
}
CURVE_POINTS = 50


@dataclass(frozen=True)
class Limits:
    pass


def detect(data: RunData, limits: Limits) -> Iterator[Finding]:
    for group in failures.grouped(data, *ADVICE):
        first = group[0]
        samples = data.process_samples().get(first.process)
        more, curve = [], []
        if samples is not None:
            points = samples.iloc[
                np.unique(np.linspace(0, len(samples) - 1, CURVE_POINTS).astype(int))
            ]
            curve = list(zip(points["time"].tolist(), points["rss"].tolist(), strict=True))
            if first.end.kind == "out_of_memory":
                more.append(
                    f"Its memory had gone from {words.size(curve[0][1])} to {words.size(samples['rss'].max())}."
                )
        if first.end.oom_kills:
            more.append(
                "The kernel's count of out-of-memory kills rose from {} to {}.".format(
                    *first.end.oom_kills
                )
            )
        yield failures.finding(
            data,
            "killed",
            group,
            " ".join(more),
            ADVICE[first.end.kind],
            memory=curve,
            oom_kills=first.end.oom_kills,
        )
