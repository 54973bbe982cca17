"""Records a vector env: it turns each call's result into the transitions and resets of its envs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepscope.probes.envs import env_kinds, scores
from stepscope.probes.envs.env_kinds import NEXT_STEP, SAME_STEP
from stepscope.probes.envs.probe import Probe
from stepscope.probes.envs.vector_rows import BatchRows, MemberRows, Outcome
from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Options, Source
from stepscope.probes.observations.track import Track
from stepscope.probes.process.recorder import Recorder
from stepscope.store import schema
from stepscope.store.schema import Array

# A larger vector env gets one row a batch, and one for each episode, instead of one for each step.
MAX_ENVS_WITH_STEP_ROWS = 256


class VectorProbe(Probe):
    """Records each env as a stream. An async call lasts from `_async` to the end of `_wait`."""

    intercepted = (*Probe.intercepted, "step_async", "step_wait", "reset_async", "reset_wait")

    def __init__(self, env: Any, options: Options, size: int) -> None:
        super().__init__(env, options)
        self._size = size
        self._mode = env_kinds.autoreset_mode(env)
        self._reset_mask: Array | None = None
        self._is_batched = size > MAX_ENVS_WITH_STEP_ROWS
        self.rows_per_call = 1 if self._is_batched else 2 * size

    def open(self, recorder: Recorder) -> Source:
        workers = [getattr(worker, "pid", None) for worker in env_kinds.worker_processes(self.env)]
        facts = {"workers": workers, "autoreset": self._mode, "batched": self._is_batched}
        source = Source(recorder, self.options, self._size, watched=self.watched_at, **facts)
        self._rows = (BatchRows if self._is_batched else MemberRows)(source, self._size, self.guard)
        self._awaits_reset: Array | None = None
        self.pending_start = 0
        return source

    def main_track(self) -> Track:
        return self._rows.track(0)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._save_reset_mask(kwargs)
        return super().reset(*args, **kwargs)

    def reset_async(self, *args: Any, **kwargs: Any) -> Any:
        self._save_reset_mask(kwargs)
        return self.call(schema.RESET, self.env.reset_async, args, kwargs, None)

    def reset_wait(self, *args: Any, **kwargs: Any) -> Any:
        start, self.pending_start = self.pending_start, 0
        return self.call(schema.RESET, self.env.reset_wait, args, kwargs, self.record_reset, start)

    def step_async(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(schema.STEP, self.env.step_async, args, kwargs, None)

    def step_wait(self, *args: Any, **kwargs: Any) -> Any:
        start, self.pending_start = self.pending_start, 0
        return self.call(schema.STEP, self.env.step_wait, args, kwargs, self.record_step, start)

    def record_render(self, frames: Any, start: int, end: int) -> None:
        has_one_each = isinstance(frames, (tuple, list)) and len(frames) == self._size
        if has_one_each:
            for member in range(1, self.main_track().source.frame_members):
                self._rows.track(member).observe_render(frames[member], start)
        super().record_render(frames[0] if has_one_each else frames, start, end)

    def record_failure(self, error: BaseException, kind: int, start: int) -> None:
        super().record_failure(error, kind, start)
        # On many systems only a parent can learn how its child died.
        with contextlib.suppress(Exception):
            for worker in env_kinds.worker_processes(self.env):
                if self.source is not None and worker.exitcode is not None:
                    events = self.source.recorder.events
                    events.write("child_exit", pid=worker.pid, code=worker.exitcode)

    def _save_reset_mask(self, kwargs: dict[str, Any]) -> None:
        """Saves the reset mask. It must precede the call, which takes it out of the options."""
        options = kwargs.get("options")
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        self._reset_mask = None if mask is None else self._per_env(mask, bool)

    def record_reset(self, result: Any, start: int, end: int) -> None:
        mask = np.ones(self._size, bool) if self._reset_mask is None else self._reset_mask
        if self._awaits_reset is not None:
            self._awaits_reset = self._awaits_reset & ~mask
        observations = env_kinds.observation_of_reset(self.env, result)
        self._rows.record(start, end, observations, None, mask)

    def record_step(self, result: Any, start: int, end: int) -> None:
        observations, rewards, terminated, truncated = env_kinds.unpack_step(result)
        info = result[-1] if isinstance(result, tuple) and len(result) > 3 else None
        terminated, truncated = self._flags(terminated), self._flags(truncated)
        is_over = terminated | truncated
        any_is_over = bool(np.count_nonzero(is_over))
        if any_is_over and isinstance(info, (list, tuple)) and len(info) == self._size:
            for member in np.flatnonzero(is_over).tolist():
                if isinstance(info[member], Mapping) and info[member].get("TimeLimit.truncated"):
                    terminated, truncated = terminated.copy(), truncated.copy()
                    terminated[member], truncated[member] = False, True
        outcome = Outcome(self._per_env(rewards, float), terminated, truncated, info)
        if any_is_over and scores.may_hold_scores(info):
            self._rows.record_scores(info, end, is_over)
        resets = None
        if self._mode == NEXT_STEP:
            resets, self._awaits_reset = self._awaits_reset, is_over if any_is_over else None
            outcome.skipped = resets
        elif self._mode == SAME_STEP and any_is_over:
            resets = outcome.replaced = is_over
        self._rows.record(start, end, observations, outcome, resets)

    def _flags(self, values: Any) -> Array:
        flags = self._per_env(values, bool)
        return np.zeros(self._size, bool) if flags is None else flags

    def _per_env(self, values: Any, kind: type) -> Array | None:
        if type(values) is not np.ndarray:
            is_list = isinstance(values, (list, tuple)) and not any(
                map(arrays.is_on_device, values[:1])
            )
            values = np.array(values) if is_list else arrays.to_array(values, self.options.copy_gpu)
        if values is None or values.size != self._size or values.dtype.kind not in "fiub":
            return None
        flat: Array = values.astype(kind, copy=False).reshape(-1)
        return flat
