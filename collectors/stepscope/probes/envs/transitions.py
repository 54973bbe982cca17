"""Tells which envs of a vector env took a step in a call, and which began an episode."""

from __future__ import annotations

from collections.abc import Collection
from itertools import compress
from typing import Any

import numpy as np

from stepscope.probes.envs import env_kinds, scores
from stepscope.probes.envs.env_kinds import DISABLED, NEXT_STEP, SAME_STEP
from stepscope.probes.envs.vector_rows import MemberRows, Outcome, VectorRows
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
        self.awaits_reset = rows.state.awaits_reset
        rows.ends_at_reset = mode == DISABLED
        # Under a guess the ends are left to Python, which may learn better from them.
        rows.state.on_ends = None if mode is None else self._on_native_ends

    def reset(self, start: int, end: int, batch: Any, mask: Any = None, ids: Any = None) -> None:
        """Writes a reset of the envs in `mask`, or with these `ids`, or else of all."""
        chosen = self._chosen(mask, ids)
        if chosen is None:
            chosen = np.ones(self._size, bool)
        elif self._is_guess and self._just_ended is not None and self._just_ended[chosen].all():
            self._mode, self._is_guess, self._held = DISABLED, False, None
            self._rows.ends_at_reset = True
        self._write_held(chosen)
        self.awaits_reset[chosen] = False
        self._rows.record(start, end, batch, None, chosen)
        self.allow_native(batch)

    def allow_native(self, batch: Any) -> None:
        """Lets the C take the next steps if their batch is like this, and no guess is at stake."""
        state = self._rows.state
        state.is_same_step, state.is_next_step = self._mode == SAME_STEP, self._mode == NEXT_STEP
        is_undecided = self._is_guess and self._just_ended is not None
        self._rows.allow_native(None if is_undecided else batch)

    def _on_native_ends(
        self, result: tuple[Any, ...], members: list[int], start: int, end: int
    ) -> list[tuple[int, int, bool]]:
        """Writes the scores of the envs that ended, for the C. Returns, if there is any to give,
        each one's final hash, its flags and whether it timed out."""
        info, rows = result[-1], self._rows
        if scores.may_hold_scores(info):
            rows.record_scores(info, end, members)
        time_outs = env_kinds.time_outs(result)
        is_cut = self._time_outs(info, members, time_outs)
        if self._mode == SAME_STEP and type(rows) is MemberRows:
            return [(*rows.observe_final(one, start, info), one in is_cut) for one in members]
        return [(0, 0, one in is_cut) for one in members] if is_cut else []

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
            members = is_over.nonzero()[0].tolist()
            if is_cut := list(self._time_outs(info, members, time_outs)):
                outcome.terminated, outcome.truncated = (
                    outcome.terminated.copy(), outcome.truncated.copy()
                )  # fmt: skip
                outcome.terminated[is_cut], outcome.truncated[is_cut] = False, True
            if scores.may_hold_scores(info):
                self._rows.record_scores(info, end, members)
        self._just_ended = is_over if any_is_over else None
        awaited = self.awaits_reset
        outcome.skipped = resets = awaited.copy() if np.count_nonzero(awaited) else None
        if any_is_over or resets is not None:
            awaited[:] = is_over if self._mode == NEXT_STEP else False
        if absent is not None:
            if resets is not None:
                awaited |= resets & absent
                resets &= ~absent
                resets = resets if resets.any() else None
            outcome.skipped = skipped = absent if resets is None else absent | resets
            if skipped.all():
                return self._rows.record(start, end, batch, None, resets)
        if any_is_over and self._mode == SAME_STEP:
            outcome.replaced = is_over
            if self._is_untried:
                self._held = start, end, arrays.to_host(batch, copy=True), is_over
            else:
                resets = is_over if resets is None else resets | is_over
        return self._rows.record(start, end, batch, outcome, resets)

    def _write_held(self, except_for: Array | None) -> None:
        if self._held is not None:
            (start, end, batch, resets), self._held = self._held, None
            resets = resets if except_for is None else resets & ~except_for
            self._rows.record_late_resets(start, end, batch, resets)

    def _time_outs(self, info: Any, members: list[int], time_outs: Any) -> Collection[int]:
        """Returns those of the envs that ended which timed out, where the API has one flag."""
        if isinstance(info, (list, tuple)) and len(info) == self._size:
            return {one for one in members if env_kinds.is_time_limit(info[one])}
        return () if time_outs is None else set(compress(members, self._flags(time_outs)[members]))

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
