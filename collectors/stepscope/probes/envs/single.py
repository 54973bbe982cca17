"""Records an env that is not a vector env, whatever its calls return."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepscope.interruptions import pass_on_interruption
from stepscope.probes.envs import env_kinds, scores
from stepscope.probes.envs.probe import Probe
from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Source
from stepscope.probes.observations.track import Track
from stepscope.probes.process.recorder import Recorder
from stepscope.store import schema
from stepscope.store.schema import RESET, STEP

# The first steps take the slow path, which learns the env's types.
SLOW_FIRST_STEPS = 6

_PLAIN_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class SingleProbe(Probe):
    """Records one stream. `fast_path` goes on from its state, and keeps that up to date."""

    def open(self, recorder: Recorder) -> Source:
        self.track = Track(Source(recorder, self.options, None, watched=self.watched_at))
        self.slow_steps_left = SLOW_FIRST_STEPS
        self.is_over = False  # The episode has ended, and no reset has come yet.
        self.is_ordinary = False  # The last step gave a 5-tuple with an array and plain numbers.
        self._autoresets = env_kinds.has_wrapper(self.env, "gymnasium.Autoreset")
        return self.track.source

    def main_track(self) -> Track:
        return self.track

    def positions(self) -> Callable[[int], tuple[int, int]]:
        track = weakref.ref(self.track)
        return lambda member: (one.episode, one.step) if (one := track()) else (0, 0)

    def record_reset(self, result: Any, start: int, end: int) -> None:
        self.write_reset(env_kinds.observation_of_reset(self.env, result), start, end)

    def record_step(self, result: Any, start: int, end: int) -> Any:
        is_five_tuple = type(result) is tuple and len(result) == 5
        if is_five_tuple:
            observation, reward, terminated, truncated, _ = result
        elif getattr(result, "step_type", None) == 0:  # dm_env's first step
            return self.write_reset(result.observation, start, end)
        else:
            observation, reward, terminated, truncated = env_kinds.unpack_step(result)
        if self.is_over and self._autoresets:
            return self.write_reset(observation, start, end)
        was_truncated = self.write_step(observation, reward, terminated, truncated, start, end)
        self.is_ordinary &= is_five_tuple
        if self.is_over and isinstance(result, tuple):
            scores.record_score(self.track.source, result[-1], end, self.track.episode)
        return env_kinds.as_truncated(result) if was_truncated else None

    def write_reset(self, observation: Any, start: int, end: int, flags: int = 0) -> None:
        """Begins an episode, and writes its first row."""
        track = self.track
        source = track.source
        track.episode += 1
        track.step = 0
        self.is_over = False
        digest = track.observe(observation, start)
        if self.guard is not None:
            self.guard.check(track)
        source.calls.append(
            start, end, 0.0, digest, track.episode, 0, 0,
            track.flags | flags | schema.NO_REWARD, False, False, RESET,
        )  # fmt: skip
        source.recorder.after_reset(end)

    def mark_truncated(self) -> None:
        """Makes the last step's row say that the episode was cut short there."""
        calls = self.track.source.calls
        row = calls.offset - schema.CALL_BYTES
        calls.buffer[calls.offset - 3 : calls.offset - 1] = bytes([False, True])  # the end flags
        calls.publish(row, schema.CALL_BYTES)
        self.is_over = True

    def write_step(
        self,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        start: int,
        end: int,
        flags: int = 0,
    ) -> bool:
        """Writes a transition's row. Returns whether the guard truncates the episode here."""
        track = self.track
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
        digest = track.observe(observation, start)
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
        self.is_ordinary = has_plain_numbers and type(observation) is np.ndarray
        if self.slow_steps_left:
            self.slow_steps_left -= 1
        return truncates


def _values(value: Any, copy_gpu: bool, is_flag: bool = False) -> list[float | None]:
    """Returns one number, or one for each agent or objective."""
    try:
        if isinstance(value, Mapping):
            value = [value["__all__"]] if is_flag and "__all__" in value else list(value.values())
        elif isinstance(value, np.ndarray):
            value = value.ravel().tolist()
        items = value if isinstance(value, (list, tuple)) else [value]
        return [arrays.to_number(item, copy_gpu) for item in items]
    except Exception:
        pass_on_interruption()
        return [None]


def _total(reward: Any, copy_gpu: bool) -> float | None:
    values = _values(reward, copy_gpu)
    return None if None in values else sum(value or 0.0 for value in values)


def _is_set(flag: Any, copy_gpu: bool) -> bool:
    values = _values(flag, copy_gpu, is_flag=True)
    return bool(values) and all(values)
