"""Loads `_accelerator.c`, which an install on Linux builds if it finds a C compiler."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from stepscope import system
from stepscope.probes.observations.arrays import hash_of
from stepscope.probes.observations.frame_retention import FrameRetention
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.track import Track
from stepscope.store import schema
from stepscope.store.writer import SegmentWriter


class State:
    """The state of the fast path, as the C `step` reads it."""

    __slots__ = ("array_dtype", "array_shape", "image", "size", "stride", "track", "writer")

    def __init__(self) -> None:
        self.writer: SegmentWriter | None = None  # while the next step may take this path
        self.track: Track | None = None
        self.image: ImageTrack | None = None
        self.array_shape: tuple[int, ...] | None = None
        self.array_dtype: np.dtype[Any] | None = None
        self.size = self.stride = 0  # in bytes, of a small array and of its floats


class Callbacks:
    """What the C `step` calls. They refer to the state, so as part of it they would be a cycle."""

    __slots__ = ("env", "on_failure", "on_unusual", "slow_step", "state")

    def __init__(self, env: Any, state: State, *functions: Callable[..., Any]) -> None:
        self.env, self.state = env, state
        self.slow_step, self.on_unusual, self.on_failure = functions


@functools.cache
def load() -> ModuleType | None:
    """Returns the C module, bound to the slots that it uses; None if it is missing or stale."""
    if not system.LINUX:
        return None
    indices = np.zeros(1, np.intp)
    try:
        module = importlib.import_module("stepscope.probes.envs._accelerator")
        owners = Callbacks, State, SegmentWriter, Track, ImageTrack, FrameRetention
        layouts = module.bind(*owners, indices, np.integer, np.ndarray.tobytes, hash_of)
    except ImportError:
        return None
    rows = schema.ROWS["calls"].size, schema.ROWS["frames"].size
    array = indices.ndim, indices.__array_interface__["data"][0], id(indices.dtype)
    return module if layouts == (*rows, *array) else None
