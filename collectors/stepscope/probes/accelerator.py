"""Loads `_accelerator.c`, which an install builds where it finds a C compiler."""

from __future__ import annotations

import importlib
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope import settings
from stepscope.probes.images import ImageTrack
from stepscope.probes.keeper import FrameKeeper
from stepscope.probes.track import Track
from stepscope.store import schema
from stepscope.store.writer import SegmentWriter

# Takes a step's result, the writer of calls, the track, the step's start and end, and then either
# an ImageTrack, or None with the size of a small array and of its floats (0 for other numbers).
# Gives True if it has recorded the step; else the observation's hash, or None if it took none.
Record = Callable[[object, object, object, int, int, object, int, int], "int | None"]


def load() -> Record | None:
    if settings.flag(settings.PORTABLE):
        return None
    try:
        module = importlib.import_module("stepscope.probes._accelerator")
        owners = SegmentWriter, Track, ImageTrack, FrameKeeper
        sizes = module.bind(*owners, np.ndarray, np.ndarray.tobytes, xxh3_64_intdigest)
    except ImportError:
        return None
    record: Record = module.record
    return record if sizes == (schema.ROWS["calls"].size, schema.ROWS["frames"].size) else None
