"""Loads `_accelerator.c`, which an install on Linux builds if it finds a C compiler."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope import system
from stepscope.probes.observations.frame_retention import FrameRetention
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.track import Track
from stepscope.store import schema
from stepscope.store.writer import SegmentWriter

if TYPE_CHECKING:
    from stepscope.probes.envs.single import SingleProbe


class Gate:
    """The state of the quick path, as the accelerated `step` reads it."""

    __slots__ = ("image", "size", "stride", "track", "writer")

    def __init__(self) -> None:
        self.writer: SegmentWriter | None = None  # while the next step may take this path
        self.track: Track | None = None
        self.image: ImageTrack | None = None
        self.size = self.stride = 0  # in bytes, of a small array and of its floats


class Calls:
    """What it calls. Apart from the gate, which the probe holds, so that there is no cycle."""

    __slots__ = ("env", "gate", "on_failure", "on_unusual", "slow_step")

    def __init__(self, gate: Gate, probe: SingleProbe, on_unusual: Callable[..., Any]) -> None:
        self.gate, self.env, self.on_unusual = gate, probe.env, on_unusual
        self.slow_step, self.on_failure = probe.step_carefully, probe.record_failure


@functools.cache
def load() -> ModuleType | None:
    if not system.LINUX:
        return None
    indices = np.zeros(1, np.intp)
    try:
        module = importlib.import_module("stepscope.probes.envs._accelerator")
        owners = Calls, Gate, SegmentWriter, Track, ImageTrack, FrameRetention
        layouts = module.bind(*owners, indices, np.integer, np.ndarray.tobytes, xxh3_64_intdigest)
    except ImportError:
        return None
    rows = schema.ROWS["calls"].size, schema.ROWS["frames"].size
    array = indices.ndim, indices.__array_interface__["data"][0], id(indices.dtype)
    return module if layouts == (*rows, *array) else None


def call_in_flight() -> int:
    """The start of the accelerated step that this thread is in, or 0."""
    module = load()
    return 0 if module is None else int(module.call_in_flight())
