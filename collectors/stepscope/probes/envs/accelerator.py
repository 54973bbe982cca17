"""Loads `_accelerator.c`, which an install on Linux builds if it finds a C compiler."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from stepscope import system
from stepscope.probes.envs.tape import Tape
from stepscope.probes.observations import arrays
from stepscope.probes.observations.arrays import hash_of
from stepscope.probes.observations.frame_retention import FrameRetention
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.source import Source
from stepscope.probes.observations.track import Track
from stepscope.store import schema
from stepscope.store.schema import Array
from stepscope.store.writer import SegmentWriter


class State:
    """The state of the fast path, as the C `step` reads it."""

    __slots__ = (
        "array_dtype",
        "array_shape",
        "image",
        "limits",
        "size",
        "stride",
        "tape",
        "track",
        "vector",
        "writer",
    )

    def __init__(self) -> None:
        self.writer: SegmentWriter | None = None  # while the next step may take this path
        self.tape: Tape | None = None
        self.track: Track | None = None
        self.image: ImageTrack | None = None
        self.array_shape: tuple[int, ...] | None = None
        self.array_dtype: np.dtype[Any] | None = None
        self.limits: bytes | None = None  # of `Bounds`
        self.vector: VectorState | None = None
        # In bytes: of a small array, or else of a vector env's rows for one call; of a float.
        self.size = self.stride = 0


class Callbacks:
    """What the C `step` calls. They refer to the state, so as part of it they would be a cycle."""

    __slots__ = ("env", "on_failure", "on_unusual", "slow_step", "state")

    def __init__(self, env: Any, state: State, *functions: Callable[..., Any]) -> None:
        self.env, self.state = env, state
        self.slow_step, self.on_unusual, self.on_failure = functions


class VectorState:
    """The counts of a vector env's episodes, which Python and C both change in place."""

    __slots__ = (
        "after_reset", "awaits_reset", "batch_dtype", "batch_limits", "batch_shape", "batches",
        "call_writer",
        "episode_writer", "episodes", "float_bytes", "is_next_step", "is_running", "is_same_step",
        "last_end", "member_bytes", "on_ends", "resets", "returns", "scratch", "starts", "steps",
    )  # fmt: skip

    def __init__(self, source: Source, size: int) -> None:
        self.call_writer, self.after_reset = source.calls, source.recorder.after_reset
        self.episode_writer: SegmentWriter | None = None  # if a call has one row for all envs
        self.on_ends: Callable[..., Any] | None = None  # Without it, ends are left to Python.
        self.resets, self.batches, self.last_end = -1, 0, 0  # of the whole batch
        self.episodes = np.full(size, -1, np.int64)
        self.steps, self.starts = np.zeros((2, size), np.int64)
        self.returns, self.scratch = np.zeros(size), np.zeros(2 * size, np.int64)
        # The next result of an env that awaits a reset is that reset's.
        self.awaits_reset, self.is_running = np.zeros((2, size), bool)
        self.is_next_step = self.is_same_step = False
        self.batch_shape: tuple[int, ...] | None = None  # while the C may take the next step

    def accept(self, like: Array | None, limits: bytes | None = None) -> None:
        """Lets the C take the steps whose batch is laid out like this one; with None, no step."""
        self.batch_shape, self.batch_limits = None, limits
        if like is not None and arrays.exponent_bytes(like.dtype) is not None:
            self.batch_dtype, self.member_bytes = like.dtype, like.nbytes // len(like)
            self.float_bytes = like.itemsize if like.dtype.kind == "f" else 0
            self.batch_shape = like.shape


@functools.cache
def load() -> ModuleType | None:
    """Returns the C module, bound to the slots that it uses; None if it is missing or stale."""
    if not system.TAKES_ACCELERATOR:
        return None
    indices = np.zeros(1, np.intp)
    try:
        module = importlib.import_module("stepscope.probes.envs._accelerator")
        owners = Callbacks, State, SegmentWriter, Track, ImageTrack, FrameRetention, VectorState
        dtypes = map(np.dtype, ["?", "i8", "f4", "f8"])
        layouts = module.bind(
            *owners, Tape, indices, np.integer, np.ndarray.tobytes, hash_of, *dtypes
        )
    except ImportError:
        return None
    rows = (schema.ROWS[table].size for table in ("calls", "frames", "episodes"))
    array = indices.ndim, indices.__array_interface__["data"][0], id(indices.dtype)
    return module if layouts == (*rows, *array) else None
