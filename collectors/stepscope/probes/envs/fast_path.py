"""The fast path: ordinary steps and resets of a single env, with no lock, system call or dict.

It is written as closures with no helper calls, because each attribute lookup here costs half a
percent of a CartPole step. Whatever is unusual goes to the probe, which is the slow path.
Where the accelerator is built, it takes the place of `step`, and hands back to `record`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope.interruptions import is_interruption
from stepscope.probes.envs import accelerator, scores
from stepscope.probes.envs.single import SingleProbe
from stepscope.probes.observations.bounds import Bounds
from stepscope.probes.process import session
from stepscope.probes.process.recorder import MIN_SAMPLED_EPISODE_NS
from stepscope.store import schema
from stepscope.store.schema import CALL_BYTES, NO_REWARD, RESET, STEP
from stepscope.system import now

_pack_step = schema.ORDINARY_STEP.pack_into
_pack_call = schema.ROWS["calls"].pack_into
_ndarray = np.ndarray
_bytes_of: Any = np.ndarray.tobytes  # It refuses other arrays, which may be on a GPU.
_CLOSED: Any = SimpleNamespace(offset=0, limit=0)
_RESET_IN_FLIGHT = schema.IN_FLIGHT + RESET
_KIND_BYTE = CALL_BYTES - 1
_FAULTS = schema.HAS_NAN | schema.HAS_INF | schema.RESHAPED

Method = Callable[..., Any]


def methods(probe: SingleProbe) -> dict[str, Method]:
    """Returns the methods for the proxy of a single env."""
    # No closure may lead back to itself: a cycle would keep the env alive until a collection.
    env = probe.env
    calls = _CLOSED  # the writer, while the next call may take this path
    track: Any = None
    tape: Any = None
    words: Any = None
    buffer: Any = None
    size = 0  # of the observation in bytes, if it is one small array of numbers
    shape: Any = None
    dtype: Any = None
    exponents = slice(0)
    image: Any = None  # its ImageTrack, if it is one image of bytes instead
    ended: Any = _CLOSED  # the writer, while the episode is over and only a reset may take it
    bounds: Bounds | None = None
    last_reset = 0

    def step(action: Any) -> Any:
        writer = calls
        offset = writer.offset
        if offset >= writer.limit:
            return callbacks.slow_step(action)
        if tape is not None:
            tape.step(action)
        # The start goes to disk first: that is how a hang or a death is placed in this call.
        # `probe._enclosing_fast_call` finds it by the names of this variable and this module.
        start = words[offset >> 3] = now()
        try:
            result = env.step(action)
        except BaseException as error:
            callbacks.on_failure(error, STEP, start)
            raise
        return record(action, result, writer, offset, start, now(), None)

    def record(
        action: Any, result: Any, writer: Any, offset: int, start: int, end: int, digest: Any
    ) -> Any:
        """Writes the step's row, and returns its result. The C may know the `digest` already."""
        try:
            observation, reward, terminated, truncated, info = result
            number = track.step + 1
            if size:
                if digest is None:
                    data = _bytes_of(observation)
                    if (
                        native  # It has found the step unusual.
                        or observation.shape != shape
                        or (observation.dtype is not dtype and observation.dtype != dtype)
                        # NaN and infinity have 127 or 255 in their exponent byte.
                        or (
                            (127 in data or 255 in data)
                            and (127 in data[exponents] or 255 in data[exponents])
                        )
                        # The accelerator compares each step with the bounds.
                        or (bounds is not None and not number & 7 and bounds.is_far(observation))
                    ):
                        raise ValueError
                    digest = xxh3_64_intdigest(data)
            elif (
                observation is image.previous
                or observation.shape != image.shape
                or observation.dtype is not image.dtype
            ):
                raise ValueError
            else:
                if type(reward) is not float:
                    reward = float(reward)  # If this fails, it must be before the frame's row.
                image.previous = observation
                image.source.action = action
                digest = image.record(observation, False, start, track.episode, number, digest)
            if terminated or truncated:
                _pack_call(
                    buffer, offset, start, end, reward, digest, track.episode, number, 0, 0,
                    terminated, truncated, STEP,
                )  # fmt: skip
                end_episode(info, end)
            else:
                _pack_step(buffer, offset + 8, end, reward, digest, track.episode, number, STEP)
            writer.offset = offset + CALL_BYTES
            track.step = number
            return result
        except BaseException as error:
            if is_interruption(error):
                probe.abandon_call(error)
        return record_unusual(STEP, result, start, end)

    def end_episode(info: Any, end: int) -> None:
        nonlocal calls, ended
        probe.is_over, calls, ended, state.writer = True, _CLOSED, calls, None
        if isinstance(info, dict) and info:
            scores.record_score(track.source, info, end, track.episode)

    def reset(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls, ended, last_reset
        writer = ended
        offset = writer.offset
        if offset >= writer.limit or not size:
            return slow_reset(*args, **kwargs)
        ended = _CLOSED
        if tape is not None:
            tape.reset(args, kwargs)
        buffer[offset + _KIND_BYTE] = _RESET_IN_FLIGHT
        start = words[offset >> 3] = now()
        try:
            result = env.reset(*args, **kwargs)
        except BaseException as error:
            callbacks.on_failure(error, RESET, start)
            raise
        end = now()
        if type(result) is tuple and len(result) == 2 and type(first := result[0]) is _ndarray:
            data = first.tobytes()
            suspects = data[exponents]
            is_alike = first.shape == shape and first.dtype == dtype
            if is_alike and 127 not in suspects and 255 not in suspects:
                episode = track.episode = track.episode + 1
                track.step = 0
                _pack_call(
                    buffer, offset, start, end, 0.0, xxh3_64_intdigest(data), episode, 0, 0,
                    NO_REWARD, False, False, RESET,
                )  # fmt: skip
                writer.offset = offset + CALL_BYTES
                probe.is_over, calls, state.writer = False, writer, writer
                if (
                    end - last_reset >= MIN_SAMPLED_EPISODE_NS
                    or end >= track.source.recorder.next_memory_sample
                ):
                    try:
                        track.source.recorder.sample_own_memory(end)
                    except Exception as error:
                        session.disable(error)
                last_reset = end
                return result
        return record_unusual(RESET, result, start, end)

    def render(*args: Any, **kwargs: Any) -> Any:
        is_beside_step = probe.source is not None and probe.source.call_start
        return (probe.render if is_beside_step else slow_render)(*args, **kwargs)

    def slow(method: Method) -> Method:
        """Wraps a method of the probe: this path is closed meanwhile, and reopened if it can be."""

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls, ended
            calls, ended, state.writer = _CLOSED, _CLOSED, None
            try:
                return method(*args, **kwargs)
            finally:
                try:
                    if probe.source and probe.is_ordinary and not (probe.guard or probe.outer):
                        reopen()
                except Exception as error:
                    session.disable(error)

        return call

    def reopen() -> None:
        nonlocal calls, ended, track, words, buffer, size, shape, dtype, exponents, image, bounds
        nonlocal tape
        track = probe.track
        tape = state.tape = probe.tape
        writer, part = track.source.calls, track.observation
        if probe.slow_steps_left or track.flags & _FAULTS:
            return
        if not (track.source.is_open and writer.mapped) or track.source.recorder.allocations:
            return
        words, buffer = writer.words, writer.buffer
        image = part.image if part.image and part.image.is_simple and not part.is_aliased else None
        exponents = part.exponents or slice(0)
        size = part.nbytes if part.image is None and part.exponents is not None else 0
        bounds = track.source.bounds.get("")
        bounds = bounds if size and bounds and bounds.shape == part.shape else None
        if size or image:
            state.limits = bounds.limits if bounds else None
            calls, ended = (_CLOSED, writer) if probe.is_over else (writer, _CLOSED)
            state.track, state.image = track, image
            shape, dtype = state.array_shape, state.array_dtype = part.shape, part.dtype
            state.size, state.stride = size, exponents.step or 0
            state.writer = None if probe.is_over else writer

    @slow
    def record_unusual(kind: int, result: Any, start: int, end: int) -> Any:
        write = probe.record_step if kind == STEP else probe.record_reset
        return probe.finish_call(probe.track.source, write, result, start, end)

    slow_step, slow_reset, slow_render = slow(probe.step), slow(probe.reset), slow(probe.render)
    slow_close, on_failure = slow(probe.close), slow(probe.record_failure)
    takes_only_action = _takes_only_action(env.step)
    state = accelerator.State()
    callbacks = accelerator.Callbacks(env, state, slow_step, record, on_failure)
    native = accelerator.load()
    fast_step = step if native is None else native.make_step(callbacks)

    def any_step(*args: Any, **kwargs: Any) -> Any:
        return fast_step(args[0]) if len(args) == 1 and not kwargs else slow_step(*args, **kwargs)

    chosen = fast_step if takes_only_action else any_step
    return {"step": chosen, "reset": reset, "render": render, "close": slow_close}


def _takes_only_action(step: Method) -> bool:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return False
    return [(one.name, one.default) for one in parameters] == [("action", inspect.Parameter.empty)]
