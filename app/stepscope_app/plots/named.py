"""The plots that `Run.plot` gives, by name."""

from __future__ import annotations

from typing import Any

from stepscope_app.data.run_data import RunData


def plot(data: RunData, name: str, x: str, stream: str | None) -> Any:
    raise NotImplementedError
