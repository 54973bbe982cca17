"""Measures of a frame's sketch. Each is a whole number from 0 to 255."""

from __future__ import annotations

import numpy as np

from stepscope.store.schema import SKETCH_BYTES, SKETCH_POINTS, Array, Columns

# Levels of 255. One sharp edge then counts no more than a patch of noise.
MAX_ROUGHNESS_LEVELS = 32
# Levels. A point of a sketch is a detail if it is this far from the background's colour.
DETAIL_LEVELS = 16
MEASURES = ("rough_across", "rough_down", "unpainted", "black", "detail")
# Sketches that are measured at once, and transposed at once, to stay within the CPU's caches.
_BLOCK_FRAMES = 4096
_TILE_FRAMES = 256
_RANKS = np.arange(1, SKETCH_POINTS + 1, dtype=np.uint8)[:, None]


def measure(sketches: Array) -> Columns:
    """Returns the `MEASURES` of each sketch."""
    found = {name: np.empty(len(sketches), np.uint8) for name in MEASURES}
    for start in range(0, len(sketches), _BLOCK_FRAMES):
        block = slice(start, start + _BLOCK_FRAMES)
        pixels, right, below = _by_point(sketches[block])
        found["rough_across"][block] = _roughness(pixels, right)
        found["rough_down"][block] = _roughness(pixels, below)
        found["unpainted"][block] = _unpainted(pixels)
        found["black"][block] = _count(pixels == 0)
        found["detail"][block] = _detail(pixels)
    return found


def change(sketches: Array, earlier: Array) -> Array:
    """Returns the mean distance of each sketch's pixels from those of an earlier one."""
    levels: Array = np.ceil(_distance(sketches, earlier)[:, :SKETCH_POINTS].mean(axis=1))
    return levels


def is_grainy(sketches: Array) -> Array:
    """Returns whether most points differ from their neighbours, about as much as from far ones."""
    pixels, right, _ = _by_point(sketches)
    near = _distance(pixels, right)
    far = _distance(pixels, np.roll(pixels, 3, axis=0))  # the same channel
    most_differ = _count(near != 0) > SKETCH_POINTS // 2
    grainy: Array = most_differ & (2 * near.sum(0, np.uint16) >= far.sum(0, np.uint16))
    return grainy


def _by_point(sketches: Array) -> Array:
    """Returns the axes (pixel or neighbour, point, frame): numpy is slow along a short last one."""
    points = np.empty((SKETCH_BYTES, len(sketches)), np.uint8)
    for start in range(0, len(sketches), _TILE_FRAMES):
        points[:, start : start + _TILE_FRAMES] = sketches[start : start + _TILE_FRAMES].T
    return points.reshape(3, SKETCH_POINTS, len(sketches))


def _count(marks: Array) -> Array:
    points: Array = marks.view(np.uint8).sum(axis=0, dtype=np.uint8)
    return points


def _distance(one: Array, other: Array) -> Array:
    distance: Array = np.maximum(one, other)
    distance -= np.minimum(one, other)
    return distance


def _roughness(pixels: Array, neighbours: Array) -> Array:
    """Returns the mean clipped distance between neighbours, in quarter levels."""
    distance = _distance(pixels, neighbours)
    # Against a row: numpy compares with a single number several times more slowly.
    np.minimum(distance, np.full_like(distance[0], MAX_ROUGHNESS_LEVELS), out=distance)
    quarters: Array = distance.sum(axis=0, dtype=np.uint16) * 4 // SKETCH_POINTS
    return quarters


def _detail(pixels: Array) -> Array:
    """Returns how many points stand out from the background. Points cycle through 3 channels."""
    channels = pixels.reshape(SKETCH_POINTS // 3, 3, -1)
    one, two, three = channels[4], channels[8], channels[12]
    median = np.maximum(np.minimum(one, two), np.minimum(np.maximum(one, two), three))
    return _count(_distance(channels, median).reshape(pixels.shape) > DETAIL_LEVELS)


def _unpainted(pixels: Array) -> Array:
    """Returns how many points at the top or at the bottom of the frame are black."""
    is_painted = (pixels != 0).view(np.uint8)
    from_top, from_bottom = ((is_painted * ranks).max(axis=0) for ranks in (_RANKS, _RANKS[::-1]))
    points: Array = SKETCH_POINTS - np.minimum(from_top, from_bottom)
    return points
