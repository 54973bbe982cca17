"""Joins what the end of a segment cut in two: an episode, or a span of bad steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stepscope.store.schema import Array, Columns
from stepscope_app.data.grouping import begins_group, bounds, reduce_groups, sorted_by

_SUMMED = ("length", "reward", "repeats", "blanks", "count", "fingerprint")
_LARGEST = ("lacks_reward", "widest")
_OF_THE_LAST_PART = ("end", "last_step", "terminated", "truncated", "is_over")


def merge_episodes(parts: Columns, keys: Sequence[str]) -> pd.DataFrame:
    parts = sorted_by(parts, *keys)
    return _merge(parts, begins_group(*(parts[key] for key in (*keys, "episode"))))


def merge_spans(parts: Columns, keys: Sequence[str]) -> pd.DataFrame:
    parts = sorted_by(parts, *keys)
    begins = begins_group(*(parts[key] for key in (*keys, "episode")))
    if "index" in parts:
        begins[1:] |= parts["index"][1:] != (parts["index"] + parts["count"])[:-1]
    else:
        begins[1:] |= parts["first_step"][1:] > parts["last_step"][:-1] + 1
    return _merge(parts, begins)


def _merge(parts: Columns, begins: Array) -> pd.DataFrame:
    if begins.all():
        return pd.DataFrame(parts, copy=False)
    first, last = bounds(begins)

    def merged(name: str, values: Array) -> Array:
        if name in _SUMMED or name in _LARGEST:
            return reduce_groups(np.add if name in _SUMMED else np.maximum, values, first)
        if name == "narrowest":
            return reduce_groups(np.minimum, values, first)
        chosen: Array = values[last if name in _OF_THE_LAST_PART else first]
        return chosen

    with np.errstate(invalid="ignore", over="ignore"):
        columns = {name: merged(name, values) for name, values in parts.items()}
    return pd.DataFrame(columns, copy=False)
