"""The hot path: ordinary steps and resets of a single env, with no lock, system call or dict.

It is written as closures with no helper calls, because each attribute lookup here costs half a
percent of a CartPole step. Whatever is unusual is handed to the probe, which does it carefully.
Where the accelerator is built, it takes the place of `step`, and hands back to `record`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope.probes.envs import accelerator
from stepscope.probes.observations.track import Track
from stepscope.probes.process.recorder import MIN_SAMPLED_EPISODE_NS
from stepscope.store import schema
from stepscope.store.schema import CALL_BYTES, RESET, STEP
from stepscope.system import now

if TYPE_CHECKING:
    from stepscope.probes.envs.single import SingleProbe

_pack_step = schema.ORDINARY_STEP.pack_into
_pack_call = schema.ROWS["calls"].pack_into
_ndarray = np.ndarray
_bytes_of: Any = np.ndarray.tobytes  # It refuses other arrays, which may be on a GPU.
_CLOSED: Any = SimpleNamespace(offset=0, limit=0)
_RESET_IN_FLIGHT = schema.IN_FLIGHT + RESET


def quick_calls(probe: SingleProbe) -> dict[str, Callable[..., Any]]:
    """`step` and `reset`. The probe gets the switches, which do not refer back to it: a cycle
    would keep the env alive until the next garbage collection."""
    env = probe.env
    calls = _CLOSED  # the writer, while the next call may take this path
    track: Any = None
    words: Any = None
    buffer: Any = None
    size = 0  # of the observation in bytes, if it is one small array of numbers
    exponents = slice(0)
    image: Any = None  # its ImageTrack, if it is one image of bytes instead
    ended: Any = _CLOSED  # the writer, while the episode is over and only a reset may take it
    last_reset = 0
    gate = accelerator.Gate()

    def step(action: Any) -> Any:
        writer = calls
        offset = writer.offset
        if offset >= writer.limit:
            return probe.step_carefully(action)
        # The start goes to disk first: that is how a hang or a death is placed in this call.
        start = words[offset >> 3] = now()
        try:
            result = env.step(action)
        except BaseException as error:
            probe.record_failure(error, STEP, start)
            raise
        return record(action, result, writer, offset, start, now(), None)

    def record(
        action: Any, result: Any, writer: Any, offset: int, start: int, end: int, digest: Any
    ) -> Any:
        """`digest` is the observation's hash, if that is known already."""
        try:
            observation, reward, terminated, truncated, _ = result
            number = track.step + 1
            if size:
                data = _bytes_of(observation)
                # NaN and infinity have 127 or 255 in their exponent byte.
                if len(data) != size or (
                    (127 in data or 255 in data)
                    and (127 in data[exponents] or 255 in data[exponents])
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
                digest = image.look(observation, False, start, number, digest)
            if terminated or truncated:
                _pack_call(
                    buffer, offset, start, end, reward, digest, track.episode, number, 0, 0,
                    terminated, truncated, STEP,
                )  # fmt: skip
                end_episode()
            else:
                _pack_step(buffer, offset + 8, end, reward, digest, track.episode, number, STEP)
            writer.offset = offset + CALL_BYTES
            track.step = number
            return result
        except Exception:
            pass
        except BaseException:
            track.source.cancel()
            raise
        probe.record_late(STEP, result, start, end)
        return result

    def end_episode() -> None:
        nonlocal calls, ended
        probe.is_over, calls, ended, gate.writer = True, _CLOSED, calls, None

    def reset(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls, ended, last_reset
        writer = ended
        offset = writer.offset
        if offset >= writer.limit or not size:
            return probe.reset_carefully(args, kwargs)
        ended = _CLOSED
        buffer[offset + CALL_BYTES - 1] = _RESET_IN_FLIGHT
        start = words[offset >> 3] = now()
        try:
            result = env.reset(*args, **kwargs)
        except BaseException as error:
            probe.record_failure(error, RESET, start)
            raise
        end = now()
        if type(result) is tuple and len(result) == 2 and type(result[0]) is _ndarray:
            data = result[0].tobytes()
            suspects = data[exponents]
            if len(data) == size and 127 not in suspects and 255 not in suspects:
                track.episode += 1
                track.step = 0
                _pack_call(
                    buffer, offset, start, end, 0.0, xxh3_64_intdigest(data), track.episode, 0, 0,
                    schema.NO_REWARD, False, False, RESET,
                )  # fmt: skip
                writer.offset = offset + CALL_BYTES
                probe.is_over, calls, gate.writer = False, writer, writer
                if (
                    end - last_reset >= MIN_SAMPLED_EPISODE_NS
                    or end >= track.source.recorder.next_memory_sample
                ):
                    probe.sample_memory(end)
                last_reset = end
                return result
        probe.record_late(RESET, result, start, end)
        return result

    def open_path(stream: Track, is_over: bool) -> None:
        nonlocal calls, ended, track, words, buffer, size, exponents, image
        track, writer, part = stream, stream.source.calls, stream.observation
        words, buffer = writer.words, writer.buffer
        image = part.image if part.image and part.image.is_simple and not part.is_aliased else None
        exponents = part.exponents or slice(0)
        size = part.nbytes if part.image is None and part.exponents is not None else 0
        if size or image:
            calls, ended = (_CLOSED, writer) if is_over else (writer, _CLOSED)
            gate.track, gate.image, gate.size, gate.stride = track, image, size, exponents.step or 0
            gate.writer = None if is_over else writer

    def close_path() -> None:
        nonlocal calls, ended
        calls = ended = _CLOSED
        gate.writer = None

    probe.open_quick_path, probe.close_quick_path = open_path, close_path
    if (native := accelerator.load()) is not None:
        return {"step": native.step_through(accelerator.Calls(gate, probe, record)), "reset": reset}
    return {"step": step, "reset": reset}
