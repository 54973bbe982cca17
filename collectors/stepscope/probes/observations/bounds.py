"""The bounds that an env declares for its observations, and what lies far outside them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.interruptions import tolerating
from stepscope.store.schema import Array

# A value is far outside if it is this many of the range's widths beyond it. Many bounds are loose.
FAR_WIDTHS = 4
# Up to this many numbers are compared faster without numpy.
MAX_LISTED = 32
MAX_DEPTH = 8


class Bounds:
    """Those of one array. `limits` has its far lower and upper limits, for the accelerator."""

    def __init__(self, low: Array, high: Array) -> None:
        self.shape, self._low, self._high = low.shape, low, high
        with np.errstate(all="ignore"):
            # A bound on one side only, such as 0 for a distance, gives no width to go by.
            slack = FAR_WIDTHS * np.where(high > low, high - low, np.inf)
            self._far = np.stack([low - slack, high + slack])
        self.limits = self._far.tobytes() if low.size <= 4096 else None
        self._listed = self._far.reshape(2, -1).tolist() if low.size <= MAX_LISTED else None

    def may_be_exceeded(self) -> bool:
        kind = np.finfo(np.float32)  # Its extremes are often given for no bound at all.
        return bool(((self._far[0] > kind.min) | (self._far[1] < kind.max)).any())

    def is_far(self, values: Array) -> bool:
        """Whether an array of this shape, or a batch of them, has a value far outside."""
        if self._listed is None or values.shape != self.shape:
            return bool(self.far(values).any())
        numbers, (low, high) = values.ravel().tolist(), self._listed
        return any(map(operator.lt, numbers, low)) or any(map(operator.gt, numbers, high))

    def far(self, values: Array) -> Array:
        is_far: Array = (values < self._far[0]) | (values > self._far[1])
        return is_far

    def describe(self, values: Array) -> dict[str, Any] | None:
        """Returns the first finite value that is far outside, with its index and bounds."""
        places = np.argwhere(self.far(values) & np.isfinite(values))
        if not len(places):
            return None
        index = tuple(places[0].tolist())
        numbers = {"value": values[index], "low": self._low[index], "high": self._high[index]}
        return {"index": index, **{name: float(one) for name, one in numbers.items()}}


def declared_bounds(space: Any, key: str = "", depth: int = 0) -> dict[str, Bounds]:
    """Returns the bounds of each Box in a space that has any, by the key of its part."""
    found: dict[str, Bounds] = {}
    with tolerating(Exception):  # It may be anything.
        parts = getattr(space, "spaces", None)
        if parts is not None and depth < MAX_DEPTH:
            for name, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
                found.update(declared_bounds(part, f"{key}/{name}".lstrip("/"), depth + 1))
        elif not (space.dtype == np.uint8 and space.high.min() == 255):
            bounds = Bounds(space.low.astype(float), space.high.astype(float))
            if bounds.may_be_exceeded():
                found[key] = bounds
    return found
