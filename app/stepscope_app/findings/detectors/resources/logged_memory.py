"""Memory in an imported run, which has only what its program logged."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from stepscope.store.schema import Array
from stepscope_app.data import digests, imported
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData

_PERCENT = re.compile(r"percent|pct|%", re.IGNORECASE)


class LoggedMemory(NamedTuple):
    name: str
    times: Array
    values: Array

    @property
    def is_percent(self) -> bool:
        return bool(_PERCENT.search(self.name))

    def format(self, value: float) -> str:
        if self.is_percent:
            return f"{value:.1f}%"
        return f"{value:,.4g}" if value < 1e4 else f"{value:,.0f}"


def logged_memory(data: RunData) -> Iterator[LoggedMemory]:
    """Yields the logged values that are named like memory in use, if the run has no samples."""
    if data.has(Has.RESOURCES):
        return
    bins = data.table(digests.METRIC_BINS)
    for name, key in imported.logged_memory(data).items():
        rows = bins[(bins["name"] == key) & bins["high"].between(0, 1e18)].sort_values("start")
        if len(rows):
            yield LoggedMemory(name, rows["start"].to_numpy(), rows["high"].to_numpy())
