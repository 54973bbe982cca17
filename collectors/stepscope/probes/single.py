"""Records an env that is not a vector env. `step` is the hot path."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope.probes import arrays, env_kinds, session
from stepscope.probes.probe import Probe
from stepscope.probes.source import Options, Source
from stepscope.probes.track import Track
from stepscope.store import schema
from stepscope.store.schema import CALL_BYTES, STEP
from stepscope.system import now

# Steps that take the careful way before the quick one is trusted with this env's types.
CAREFUL_FIRST_STEPS = 6

_pack_ordinary = schema.ORDINARY_CALL.pack_into
_PLAIN_NUMBERS = (float, int, bool, np.floating, np.integer, np.bool_)
_NOT_RECORDING: Any = SimpleNamespace(offset=0, limit=0)
_NO_ARGUMENTS: dict[str, Any] = {}


class SingleProbe(Probe):
    __slots__ = (
        "_autoresets", "_careful_steps", "_exponents", "_is_over", "_is_plain", "_plain_bytes",
        "_quick", "_track",
    )  # fmt: skip

    def __init__(self, env: Any, options: Options) -> None:
        # The writer of calls while the next step may take the quick way.
        self._quick = _NOT_RECORDING
        super().__init__(env, options)

    def open(self, source: Source) -> None:
        self._track = Track(source)
        self._careful_steps = CAREFUL_FIRST_STEPS
        self._autoresets = env_kinds.resets_on_next_step(self.env)
        self._is_over = self._is_plain = False
        self._plain_bytes = 0
        self._exponents = arrays.NO_BYTES

    def main_track(self) -> Track:
        return self._track

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._quick = _NOT_RECORDING
        return self.call(schema.RESET, self.env.reset, args, kwargs, self._record_reset)

    def step(self, action: Any) -> Any:
        calls = self._quick
        offset = calls.offset
        if offset >= calls.limit:
            self._quick = _NOT_RECORDING
            return self.call(STEP, self.env.step, (action,), _NO_ARGUMENTS, self._record_step)
        # The start goes to disk first: that is how a hang or a death is placed in this call.
        start = calls.words[offset >> 3] = now()
        try:
            result = self.env.step(action)
        except BaseException as error:
            self.record_failure(error, STEP, start)
            raise
        end = now()
        try:
            observation, reward, terminated, truncated, _ = result
            if self._plain_bytes:
                data = observation.tobytes()
                suspects = data[self._exponents]
                if len(data) == self._plain_bytes and 127 not in suspects and 255 not in suspects:
                    track = self._track
                    _pack_ordinary(
                        calls.buffer, offset + 8, end, reward, xxh3_64_intdigest(data),
                        track.episode, track.step + 1, terminated, truncated, STEP,
                    )  # fmt: skip
                    calls.offset = offset + CALL_BYTES
                    track.step += 1
                    if terminated or truncated:
                        self._is_over, self._quick = True, _NOT_RECORDING
                    return result
        except Exception:
            pass
        except BaseException:
            self._track.source.cancel()
            raise
        try:
            if self._track.source.is_open:
                self._record_step(result, start, end)
        except Exception as error:
            session.step_aside(error)
        except BaseException:
            self._track.source.cancel()
            raise
        return result

    def step_with_any_arguments(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return self.step(args[0])
        self._quick = _NOT_RECORDING
        return self.call(STEP, self.env.step, args, kwargs, self._record_step)

    def _record_reset(self, result: Any, start: int, end: int) -> None:
        self.record_reset(env_kinds.observation_of_reset(self.env, result), start, end)

    def record_reset(self, observation: Any, start: int, end: int, flags: int = 0) -> None:
        track = self._track
        source = track.source
        track.episode += 1
        track.step = 0
        self._is_over = False
        digest = track.look(observation, start)
        if self.guard is not None:
            self.guard.check(track)
        source.calls.append(
            start, end, 0.0, digest, track.episode, 0, 0,
            track.flags | flags | schema.NO_REWARD, False, False, schema.RESET,
        )  # fmt: skip
        if end >= source.recorder.next_memory_sample:
            source.recorder.sample_own_memory(end)
        if self._is_plain and not (track.flags and self._plain_bytes):
            self._quick = source.calls

    def _record_step(self, result: Any, start: int, end: int) -> Any:
        if type(result) is tuple and len(result) == 5:
            observation, reward, terminated, truncated, _ = result
        elif hasattr(result, "step_type") and result.step_type == 0:
            return self.record_reset(result.observation, start, end)
        else:
            observation, reward, terminated, truncated = env_kinds.unpack_step(result)
        if self._is_over and self._autoresets:
            return self.record_reset(observation, start, end)
        was_truncated = self.record_step(observation, reward, terminated, truncated, start, end)
        return env_kinds.as_truncated(result) if was_truncated else None

    def record_step(
        self,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        start: int,
        end: int,
        flags: int = 0,
    ) -> bool:
        """Whether the guard truncates the episode here."""
        track = self._track
        has_plain_types = (
            isinstance(reward, _PLAIN_NUMBERS)
            and isinstance(terminated, _PLAIN_NUMBERS)
            and isinstance(truncated, _PLAIN_NUMBERS)
        )
        if not has_plain_types:
            reward = _total(reward, self.options.copy_gpu)
            terminated = _is_set(terminated, self.options.copy_gpu)
            truncated = _is_set(truncated, self.options.copy_gpu)
            if reward is None:
                reward, flags = math.nan, flags | schema.NO_REWARD
        is_over = terminated or truncated
        # An env that goes on after its end, with no reset, has begun an episode by itself.
        if track.episode < 0 or (self._is_over and not is_over):
            track.episode += 1
            track.step = 0
        track.step += 1
        digest = track.look(observation, start)
        track.flags |= flags
        truncates = False
        if self.guard is not None:
            self.guard.check(track, reward)
            truncates = self.guard.must_truncate and not is_over
        track.source.calls.append(
            start, end, reward, digest, track.episode, track.step, 0,
            track.flags, terminated, truncated or truncates, STEP,
        )  # fmt: skip
        self._is_over = is_over or truncates
        if self._careful_steps or self._quick is _NOT_RECORDING or self._plain_bytes or is_over:
            self._choose_way(observation, has_plain_types)
        return truncates

    def _choose_way(self, observation: Any, has_plain_types: bool) -> None:
        track, part = self._track, self._track.observation
        self._careful_steps = max(0, self._careful_steps - 1)
        self._is_plain = (
            not self._careful_steps
            and self.guard is None
            and self._outer is None
            and track.source.calls.mapped
        )
        self._plain_bytes = 0
        is_small_array = type(observation) is np.ndarray and part.image is None
        if (
            has_plain_types
            and is_small_array
            and part.exponents is not None
            and not (track.flags & ~schema.ALIASED)
        ):
            self._plain_bytes, self._exponents = observation.nbytes, part.exponents
        self._quick = track.source.calls if self._is_plain and not self._is_over else _NOT_RECORDING


def _values(value: Any, copy_gpu: bool) -> list[float | None]:
    """One number, or one for each agent or objective."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    items = value if isinstance(value, (list, tuple)) else [value]
    return [arrays.to_number(item, copy_gpu) for item in items]


def _total(reward: Any, copy_gpu: bool) -> float | None:
    values = _values(reward, copy_gpu)
    return None if None in values else sum(value or 0.0 for value in values)


def _is_set(flag: Any, copy_gpu: bool) -> bool:
    if isinstance(flag, Mapping) and "__all__" in flag:
        flag = flag["__all__"]
    values = _values(flag, copy_gpu)
    return bool(values) and all(values)
