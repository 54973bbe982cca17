"""Finds where a series of returns fell far below what it had held, and stayed there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepscope.store.schema import Array

# A series is judged in up to this many blocks, each the mean of at least this many values.
MAX_BLOCKS, MIN_BLOCK_VALUES = 50, 3
# A level is held, or stays, for this share of the blocks, and at least this many.
HOLDING_SHARE, MIN_HOLDING_BLOCKS = 0.1, 3


@dataclass(frozen=True)
class Limits:
    # The fall, as a share of what the run had gained, and of the size of its returns.
    lost_share: float = 0.6
    size_share: float = 0.4
    # The fall, in deviations of the blocks around the two levels.
    noise_factor: float = 5.0
    # A run has learnt if it gained this many deviations of its early returns. One that began high
    # must fall at once, by twice as many.
    learnt_deviations: float = 2.0
    # The low lasts this many times as long as any that the run has recovered from.
    recovery_factor: float = 2.0


class Collapse(NamedTuple):
    held_from: int  # the index of a value, as is the next
    onset: int
    held: float
    low: float


def find_collapse(values: Array, limits: Limits) -> Collapse | None:
    count = min(MAX_BLOCKS, len(values) // MIN_BLOCK_VALUES)
    width = max(MIN_HOLDING_BLOCKS, round(HOLDING_SHARE * count))
    if count < 2 * width + 1:
        return None
    edges = np.arange(count + 1) * len(values) // count
    means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    windows = np.lib.stride_tricks.sliding_window_view(means, width)
    best = int(np.median(windows[: count - 2 * width + 1], axis=1).argmax())
    held, last = float(np.median(windows[best])), float(np.median(windows[-1]))
    is_low = means < (held + last) / 2
    begins = count - int(np.append(~is_low[::-1], True).argmax())
    if count - begins < width or begins < best + width - 1:
        return None
    low = float(np.median(means[begins:]))
    fall = held - low

    start = int(means[: best + 1].argmin())
    gain, early = held - means[start], values[: edges[width]]
    has_learnt = gain > limits.learnt_deviations * _noise(early)
    least = limits.lost_share * gain
    if not has_learnt:
        # It may have begun from a checkpoint. One that only sinks has never learnt.
        if np.quantile(means[: begins - 1], 0.1) < held - fall / 4:
            return None
        least = 2 * limits.learnt_deviations * _noise(values[: edges[best + width]])
    noise = max(_noise(windows[best]), _noise(means[begins:]))
    if fall <= max(
        least, limits.noise_factor * noise, limits.size_share * max(abs(held), abs(low))
    ):
        return None
    highs = np.flatnonzero(~is_low)
    if count - begins < limits.recovery_factor * (np.diff(highs).max(initial=1) - 1):
        return None
    # The split that fits the two levels best.
    around = slice(edges[begins - 1], edges[begins + 1])
    excess = np.append(0, np.cumsum(values[around] - (held + low) / 2))
    return Collapse(int(edges[best]), int(around.start + excess.argmax()), held, low)


def _noise(values: Array) -> float:
    """Returns the deviation of values around their own trend."""
    positions = np.arange(len(values))
    return float(np.std(values - np.polyval(np.polyfit(positions, values, 1), positions)))
