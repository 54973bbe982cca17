"""Records an env that is not a vector env, whatever its calls return."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepscope.probes.envs import env_kinds
from stepscope.probes.envs.probe import Probe
from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Options, Source
from stepscope.probes.observations.track import Track
from stepscope.probes.process import session
from stepscope.store import schema
from stepscope.store.schema import RESET, STEP

# Steps that are recorded carefully before the quick path is trusted with this env's types.
CAREFUL_FIRST_STEPS = 6

_PLAIN_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_FAULTS = schema.HAS_NAN | schema.HAS_INF | schema.RESHAPED
_NO_ARGUMENTS: dict[str, Any] = {}


class SingleProbe(Probe):
    __slots__ = (
        "_autoresets",
        "_careful_steps",
        "_is_ordinary",
        "_track",
        "close_quick_path",
        "is_over",
        "open_quick_path",
    )

    def __init__(self, env: Any, options: Options) -> None:
        self.open_quick_path: Callable[[Track, bool], None] = lambda track, is_over: None
        self.close_quick_path: Callable[[], None] = lambda: None
        super().__init__(env, options)

    def open(self, source: Source) -> None:
        self._track = Track(source)
        self._careful_steps = CAREFUL_FIRST_STEPS
        self._autoresets = env_kinds.resets_on_next_step(self.env)
        self.is_over = self._is_ordinary = False

    def main_track(self) -> Track:
        return self._track

    def step_carefully(self, action: Any) -> Any:
        return self.call(STEP, self.env.step, (action,), _NO_ARGUMENTS, self._record_step)

    def step_with_any_arguments(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(STEP, self.env.step, args, kwargs, self._record_step)

    def reset_carefully(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.call(RESET, self.env.reset, args, kwargs, self._record_reset)

    def before_call(self) -> None:
        self.close_quick_path()

    def after_call(self) -> None:
        if self._may_be_quick():
            self.open_quick_path(self._track, self.is_over)

    def record_late(self, kind: int, result: Any, start: int, end: int) -> None:
        """Record a call that began on the quick path and gave what that cannot handle."""
        try:
            self.close_quick_path()
            if self._track.source.is_open:
                (self._record_step if kind == STEP else self._record_reset)(result, start, end)
                self.after_call()
        except Exception as error:
            session.disable(error)
        except BaseException:
            self._track.source.cancel()
            raise

    def sample_memory(self, at: int) -> None:
        try:
            self._track.source.recorder.sample_own_memory(at)
        except Exception as error:
            session.disable(error)

    def record_reset(self, observation: Any, start: int, end: int, flags: int = 0) -> None:
        track = self._track
        source = track.source
        track.episode += 1
        track.step = 0
        self.is_over = False
        digest = track.look(observation, start)
        if self.guard is not None:
            self.guard.check(track)
        source.calls.append(
            start, end, 0.0, digest, track.episode, 0, 0,
            track.flags | flags | schema.NO_REWARD, False, False, RESET,
        )  # fmt: skip
        source.recorder.after_reset(end)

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
        has_plain_numbers = (
            isinstance(reward, _PLAIN_NUMBERS)
            and isinstance(terminated, _PLAIN_NUMBERS)
            and isinstance(truncated, _PLAIN_NUMBERS)
            and not (isinstance(reward, int) and abs(reward) > sys.float_info.max)
        )
        if not has_plain_numbers:
            reward = _total(reward, self.options.copy_gpu)
            terminated = _is_set(terminated, self.options.copy_gpu)
            truncated = _is_set(truncated, self.options.copy_gpu)
            if reward is None:
                reward, flags = math.nan, flags | schema.NO_REWARD
        is_over = terminated or truncated
        # An env that goes on after its end, with no reset, has begun an episode by itself.
        if track.episode < 0 or (self.is_over and not is_over):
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
        self.is_over = is_over or truncates
        self._is_ordinary = has_plain_numbers and type(observation) is np.ndarray
        if self._careful_steps:
            self._careful_steps -= 1
        return truncates

    def _may_be_quick(self) -> bool:
        if not self._is_ordinary or self._careful_steps or self.guard or self._outer:
            return False
        source = self._track.source
        return source.is_open and source.calls.mapped and not self._track.flags & _FAULTS

    def _record_reset(self, result: Any, start: int, end: int) -> None:
        self.record_reset(env_kinds.observation_of_reset(self.env, result), start, end)

    def _record_step(self, result: Any, start: int, end: int) -> Any:
        if type(result) is tuple and len(result) == 5:
            observation, reward, terminated, truncated, _ = result
        elif getattr(result, "step_type", None) == 0:
            return self.record_reset(result.observation, start, end)
        else:
            observation, reward, terminated, truncated = env_kinds.unpack_step(result)
        if self.is_over and self._autoresets:
            return self.record_reset(observation, start, end)
        was_truncated = self.record_step(observation, reward, terminated, truncated, start, end)
        self._is_ordinary = self._is_ordinary and type(result) is tuple and len(result) == 5
        return env_kinds.as_truncated(result) if was_truncated else None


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
