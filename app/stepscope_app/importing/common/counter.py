"""Sums a count so far, such as of steps, that may begin again from 0 or from a checkpoint."""

from __future__ import annotations

# After a restart, a count of up to this many times a row's increase has begun from 0.
MAX_FIRST_COUNT = 1.5


class Counter:
    def __init__(self) -> None:
        self.total: int | None = None
        self._count = 0
        self._latest = self._largest = 0  # increases from one row to the next
        self._is_excerpt = False  # Its first count also holds rows that the file lacks.
        self._doubtful = 0  # what the total lacks if the last row, a restart, began from 0

    def add(
        self, value: float, is_first: bool = True, is_restart: bool = False, is_afresh: bool = False
    ) -> int | None:
        """Takes the next count, and returns its increase if that is known.

        `is_first`: the row may be the program's first. `is_restart` and `is_afresh`: other
        counters show that the program began again, and that it did so from 0.
        """
        before, self._count = self._count, (count := int(value))
        doubtful, self._doubtful = self._doubtful, 0
        if self.total is None:
            self.total, self._is_excerpt = count, not is_first
            return count if is_first else None
        increase: int | None = count - before
        if is_restart or count < before:
            size = self._largest or (0 if self._is_excerpt else before)
            if is_afresh or count <= MAX_FIRST_COUNT * size:
                increase = count
            else:
                if count < before:  # From a checkpoint. Only rows of one size tell this one's.
                    increase = size if size == self._latest and size and not count % size else None
                self._doubtful = count - (increase or 0)
        else:
            if before <= MAX_FIRST_COUNT * (count - before):
                self.total += doubtful
            self._latest, self._largest = count - before, max(self._largest, count - before)
        self.total += increase or 0
        return increase
