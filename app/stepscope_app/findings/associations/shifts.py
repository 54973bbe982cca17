"""What came with a lasting change that happened once: logged values that changed there too.

The controls are the run's earlier stretches, so a steady drift is not named.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepscope import words
from stepscope.store.schema import Array
from stepscope_app.data import digests
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.associations.significance import (
    MAX_ASSOCIATIONS,
    RARE_SHARE,
    SINGLE_FACTOR,
)
from stepscope_app.findings.common.model import Association, Basis

MIN_CONTROLS = 4


class Shift(NamedTuple):
    """A run cut into stretches of equally many episodes, and the one in which a change began."""

    edges: Array  # Unix times, from the run's start to its end
    place: int

    @property
    def since(self) -> float:
        return float(self.edges[self.place])

    @property
    def until(self) -> float:
        return float(self.edges[self.place + 1])

    def stretch_of(self, times: Array) -> Array:
        """Returns 0 for times in the shift's own stretch, -1 in the one before, and so on."""
        return np.searchsorted(self.edges, times, "right") - 1 - self.place

    def is_rare(self, times: Array) -> bool:
        """Whether few of the earlier stretches have one of these times."""
        return len(np.unique(self.stretch_of(times[times < self.since]))) <= RARE_SHARE * self.place


def shifted_values(data: RunData, shift: Shift) -> list[Association]:
    """Returns the logged values that moved far more across the shift than across any control."""
    bins = data.table(digests.METRIC_BINS).dropna()
    bins = bins.assign(
        value=bins["low"] / 2 + bins["high"] / 2,
        stretch=shift.stretch_of(bins["end"].to_numpy()),
    )
    found = []
    for name, rows in bins[bins["stretch"] <= 1].groupby("name"):
        levels = rows.groupby("stretch")["value"].median()
        before = levels[levels.index < 0].to_numpy()
        if len(before) < MIN_CONTROLS + 2 or not (levels.index >= 0).any():
            continue
        later = levels[levels.index >= 0].to_numpy()
        after = later[np.abs(later - before[-1]).argmax()]
        # Values move most as learning begins, so only the later half is compared.
        controls = np.abs(before[2:] - before[:-2])[-max(MIN_CONTROLS, len(before) // 2) :]
        change, text = abs(after - before[-1]), data.record.names.get(name, "?")
        if change > SINGLE_FACTOR * controls.max() and words.number(after) != words.number(
            before[-1]
        ):
            summary = (
                f"The logged {text} went from {words.number(before[-1])} to {words.number(after)}"
                " there, which is far more than it had moved before."
            )
            basis = Basis("", (float(after),), tuple(before[-len(controls) :].tolist()))
            found.append((controls.max() / change, Association(f"metric:{text}", summary, basis)))
    return [one for _, one in sorted(found, key=lambda pair: pair[0])[:MAX_ASSOCIATIONS]]
