"""Records a pool: a vector env with `send` and `recv`, whose results may be of only some envs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepscope.probes.envs import env_kinds
from stepscope.probes.envs.vector import VectorProbe
from stepscope.probes.observations.source import Source
from stepscope.probes.process.recorder import Recorder
from stepscope.store import schema
from stepscope.store.schema import Array

# What envpool adds to an observation under the dm_env API, to say whose it is.
_ID_FIELDS = ("env_id", "players")
# PufferLib's `recv` gives a step's five results, then the agents' ids and which of them are alive.
_RESULTS_WITH_IDS = 7


class PoolProbe(VectorProbe):
    """Records envpool and PufferLib. A step lasts as long as its `send` and its `recv` together.

    The time between the two is the learner's, which may spend a whole update there.
    """

    intercepted = (*VectorProbe.intercepted, "async_reset", "send", "recv")

    def open(self, recorder: Recorder) -> Source:
        self._sending_ns = 0
        self._everyone = np.arange(self._size)
        return super().open(recorder)

    def methods(self) -> dict[str, Callable[..., Any]]:
        # The C's own `step` would not look whose the rows are.
        return {**super().methods(), "step": self.step}

    def async_reset(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(schema.RESET, self.env.async_reset, args, kwargs, self._record_async_reset)

    def send(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(schema.STEP, self.env.send, args, kwargs, self._record_send)

    def recv(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(schema.STEP, self.env.recv, args, kwargs, self.record_step)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._pool_ids = kwargs.get("env_id", args[0] if args else None)
        return super().reset(*args, **kwargs)

    def record_reset(self, result: Any, start: int, end: int) -> None:
        # An asynchronous pool returns the first few, and the others with later calls.
        if isinstance(self._pool_ids, np.ndarray):
            self._await_resets(np.isin(self._everyone, self._pool_ids))
        else:
            self._await_resets(True if self._reset_mask is None else self._reset_mask)
        batch = env_kinds.observation_of_reset(self.env, result, is_vector=True)
        info = result[1] if type(result) is tuple and batch is not result else None
        self._record(start, end, info, batch, (None, None, None), None, None)

    def record_step(self, result: Any, start: int, end: int) -> None:
        ids = is_alive = None
        if type(result) is tuple and len(result) == _RESULTS_WITH_IDS:
            result, (ids, is_alive) = result[:5], result[5:]
        info = result[-1] if type(result) is tuple else None
        if self._rows.state.batch_shape is not None and self._is_of_all(info, ids, is_alive):
            whole = (*result[:-1], info if type(info) is dict else {})
            if self._record_natively(whole, start - self._sending_ns, end):
                self._sending_ns = 0
                return
        batch, *values = env_kinds.unpack_step(result)
        self._record(start, end, info, batch, values, ids, is_alive)

    def _is_of_all(self, info: Any, ids: Any, is_alive: Any) -> bool:
        """Whether a step's result has a row for each env, in order."""
        if info is None or (is_alive is not None and np.count_nonzero(is_alive) < self._size):
            return False
        ids = self._ids(info) if ids is None else ids
        return ids is None or np.asarray(ids, np.intp).tobytes() == self._everyone.tobytes()

    def _ids(self, info: Any) -> Any:
        ids = info.get("env_id") if isinstance(info, (dict, Mapping)) else None
        return env_kinds.latest_pool_ids(self.env) if ids is None else ids

    def _record_async_reset(self, result: Any, start: int, end: int) -> None:
        self._await_resets(True)
        self._record_send(result, start, end)

    def _record_send(self, result: Any, start: int, end: int) -> None:
        self._sending_ns += end - start
        self._rows.source.cancel()

    def _await_resets(self, chosen: Any) -> None:
        self._transitions.awaits_reset |= np.asarray(chosen, bool)

    def _record(
        self, start: int, end: int, info: Any, batch: Any, values: Any, ids: Any, is_alive: Any
    ) -> None:
        """Writes a result whose rows are those of the envs with these `ids`."""
        start, self._sending_ns = start - self._sending_ns, 0
        if "env_id" in getattr(batch, "_fields", ()):
            ids = batch.env_id
            batch = {key: part for key, part in batch._asdict().items() if key not in _ID_FIELDS}
            batch = batch["obs"] if list(batch) == ["obs"] else batch
        elif ids is None:
            ids = self._ids(info)
        ids = self._everyone if ids is None else np.asarray(ids).reshape(-1)
        absent = np.ones(self._size, bool)
        absent[ids] = False if is_alive is None else np.logical_not(is_alive)
        # A reset may leave the last step's reward and flags in the buffers.
        unused = absent | self._transitions.awaits_reset
        rewards, terminated, truncated = (self._by_env(one, ids, unused) for one in values)
        is_in_order = np.array_equal(ids, self._everyone)
        self._rows.places = None if is_in_order else self._by_env(np.arange(len(ids)), ids, absent)
        # PufferLib's list of infos does not say whose they are.
        info = info if is_in_order and isinstance(info, Mapping) else None
        self._transitions.step(
            start, end, info, batch, rewards, terminated, truncated, None, absent
        )
        self._transitions.allow_native(batch)

    def _by_env(self, values: Any, ids: Array, unused: Array) -> Array | None:
        if not isinstance(values, np.ndarray) or values.size != len(ids):
            return None
        spread = np.zeros(self._size, values.dtype)
        spread[ids] = values.reshape(-1)
        spread[unused] = 0
        return spread
