"""The difference between two runs."""

from __future__ import annotations

from typing import Any

from stepscope_app.data.run_data import RunData


def diff(first: RunData, second: RunData) -> Any:
    raise NotImplementedError
