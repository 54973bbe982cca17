"""Tells which envs of a vector env took a step in a call, and which began an episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.probes.envs import scores
from stepscope.probes.envs.env_kinds import DISABLED, NEXT_STEP, SAME_STEP
from stepscope.probes.envs.vector_rows import Outcome, VectorRows
from stepscope.probes.observations import arrays
from stepscope.store.schema import Array


class Transitions:
    """Applies a vector env's autoreset mode to its calls, and has their rows written.

    An env that states no mode is taken to reset in the same step, until the program is seen to
    reset just those envs that ended. It holds no env, since calls may be written after it is gone.
    """

    def __init__(self, rows: VectorRows, size: int, mode: str | None) -> None:
        self._rows = rows
        self._size = size
        self._mode = mode or SAME_STEP
        self._is_guess = self._is_untried = mode is None
        self._just_ended: Array | None = None
        # The first resets under a guess, which wait for the next call to bear it out.
        self._held: tuple[int, int, Any, Array] | None = None
        self.awaits_reset: Array | None = None  # The next result of these envs is a reset's.
        rows.ends_at_reset = mode == DISABLED

    def reset(self, start: int, end: int, batch: Any, mask: Any = None, ids: Any = None) -> None:
        """Writes a reset of the envs in `mask`, or with these `ids`, or else of all."""
        chosen = self._chosen(mask, ids)
        if chosen is None:
            chosen = np.ones(self._size, bool)
        elif self._is_guess and self._just_ended is not None and self._just_ended[chosen].all():
            self._mode, self._is_guess, self._held = DISABLED, False, None
            self._rows.ends_at_reset = True
        self._write_held(chosen)
        if self.awaits_reset is not None:
            self.awaits_reset = self.awaits_reset & ~chosen
        self._rows.record(start, end, batch, None, chosen)

    def step(
        self,
        start: int,
        end: int,
        info: Any,
        batch: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        time_outs: Any = None,
        absent: Array | None = None,
    ) -> None:
        """Writes a step of all envs but those `absent`. An end in `time_outs` is a truncation."""
        if self._held is not None:
            self._write_held(None)
            self._is_untried = False
        outcome = Outcome(
            self._per_env(rewards, float), self._flags(terminated), self._flags(truncated), info
        )
        if outcome.rewards is None and arrays.is_on_device(rewards):
            self._rows.source.note_unchecked("on_device", "reward", detail="rewards")
        is_over = outcome.terminated | outcome.truncated
        any_is_over = bool(np.count_nonzero(is_over))
        if any_is_over:
            self._mark_time_outs(outcome, is_over, time_outs)
            if scores.may_hold_scores(info):
                self._rows.record_scores(info, end, is_over)
        self._just_ended = ended = is_over if any_is_over else None
        resets, self.awaits_reset = self.awaits_reset, ended if self._mode == NEXT_STEP else None
        outcome.skipped = resets
        if absent is not None:
            self.awaits_reset = _union(self.awaits_reset, _within(resets, absent))
            resets = _within(resets, ~absent)
            outcome.skipped = skipped = absent if resets is None else absent | resets
            if skipped.all():
                return self._rows.record(start, end, batch, None, resets)
        if any_is_over and self._mode == SAME_STEP:
            outcome.replaced = is_over
            if self._is_untried:
                self._held = start, end, arrays.to_host(batch, copy=True), is_over
            else:
                resets = _union(resets, is_over)
        return self._rows.record(start, end, batch, outcome, resets)

    def _write_held(self, except_for: Array | None) -> None:
        if self._held is not None:
            (start, end, batch, resets), self._held = self._held, None
            resets = resets if except_for is None else resets & ~except_for
            self._rows.record_late_resets(start, end, batch, resets)

    def _mark_time_outs(self, outcome: Outcome, is_over: Array, time_outs: Any) -> None:
        """Tells truncation from termination under the APIs that have one flag for both."""
        info = outcome.info
        if isinstance(info, (list, tuple)) and len(info) == self._size:
            time_outs = np.zeros(self._size, bool)
            for member in is_over.nonzero()[0].tolist():
                if isinstance(info[member], Mapping) and info[member].get("TimeLimit.truncated"):
                    time_outs[member] = True
        if time_outs is not None:
            is_cut = self._flags(time_outs) & is_over
            outcome.terminated = outcome.terminated & ~is_cut
            outcome.truncated = outcome.truncated | is_cut

    def _chosen(self, mask: Any, ids: Any) -> Array | None:
        ids = None if ids is None else self._to_array(ids)
        if ids is None:
            return None if mask is None else self._per_env(mask, bool)
        if ids.size and ids.dtype.kind not in "iu":
            return self._per_env(ids, bool)
        return np.isin(np.arange(self._size), ids % self._size)

    def _flags(self, values: Any) -> Array:
        flags = self._per_env(values, bool)
        return np.zeros(self._size, bool) if flags is None else flags

    def _per_env(self, values: Any, kind: type) -> Array | None:
        if type(values) is not np.ndarray:
            values = self._to_array(values)
        if values is None or values.size != self._size or values.dtype.kind not in "fiub":
            return None
        flat: Array = values.astype(kind, copy=False).reshape(-1)
        return flat

    def _to_array(self, values: Any) -> Array | None:
        if isinstance(values, (list, tuple, range)):
            return None if any(map(arrays.is_on_device, values[:1])) else np.array(values)
        return arrays.to_array(values, self._rows.source.options.copy_gpu)


def _union(one: Array | None, other: Array | None) -> Array | None:
    return other if one is None else one if other is None else one | other


def _within(mask: Array | None, other: Array) -> Array | None:
    both = None if mask is None else mask & other
    return both if both is not None and both.any() else None
