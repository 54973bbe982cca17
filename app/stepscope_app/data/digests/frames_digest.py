"""Sums up one segment of frames, with measures of each one's sketch."""

from __future__ import annotations

import numpy as np

from stepscope.store import schema
from stepscope.store.schema import SKETCH_POINTS, Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.digests import Digest
from stepscope_app.data.digests.calls_digest import fingerprints
from stepscope_app.data.grouping import (
    begins_group,
    bounds,
    concatenate,
    reduce_groups,
    runs,
    seconds,
    select,
    sorted_by,
)

# What a span of frames is. A flat one is not blank all over, but its sketch shows nothing.
BLANK, STILL, FLAT = range(3)
BINS_PER_SEGMENT = 128
MAX_JUMP_ROWS = 64
# Levels of 255. One sharp edge then counts no more than a patch of noise.
MAX_ROUGHNESS_LEVELS = 32
# A jump changes a sketch by this many levels, and this many times more than each frame before it.
JUMP_LEVELS = 4
JUMP_FACTOR = 3
JUMP_HISTORY_FRAMES = 4
# Levels. A point of a sketch is a detail if it is this far from the background's colour.
DETAIL_LEVELS = 16
# Points of a flat sketch that may be details: a counter or a cursor can fall on a few.
MAX_DETAILS_WHEN_FLAT = 3
# What `measure` gives for each frame, as whole numbers from 0 to 255. The change comes last.
MEASURES = ("rough_across", "rough_down", "unpainted", "black", "detail", "change")


def measure(frames: Columns, before: Digest | None) -> tuple[Columns, Columns]:
    """Returns the frames by image and time with their `MEASURES`, and each image's last frame."""
    tail = before[digests.LAST_FRAMES] if before else None
    fresh = {**frames, "index": np.full(len(frames["time"]), -1)}
    rows = sorted_by(concatenate([tail, fresh]) if tail else fresh, "stream", "key")
    begins = begins_group(rows["stream"], rows["key"])
    # Rendering twice without a step in between says nothing new.
    is_new = begins | begins_group(rows["episode"], rows["step"], rows["hash"])
    if not is_new.all():
        rows, begins = select(rows, is_new), begins[is_new]
    first, last = bounds(begins)
    is_fresh = rows["index"] < 0
    offsets = np.repeat(np.maximum(rows["index"][first], 0) - first, last - first + 1)
    rows = {**rows, "index": np.arange(len(begins)) + offsets}
    new_tail = select(rows, last)

    sketch = rows["sketch"]
    pixels = sketch[:, :SKETCH_POINTS]
    rows["rough_across"] = _roughness(pixels, sketch[:, SKETCH_POINTS : 2 * SKETCH_POINTS])
    rows["rough_down"] = _roughness(pixels, sketch[:, 2 * SKETCH_POINTS :])
    rows["rough_down_before"] = np.roll(rows["rough_down"], 1)
    rows["unpainted"] = _unpainted(pixels)
    rows["black"] = (pixels == 0).sum(axis=1, dtype=np.uint8)
    rows["detail"] = _detail(pixels)
    change = rows["change"].copy()
    seams = first[~is_fresh[first] & (last > first)] + 1
    change[seams] = np.ceil(_distance(pixels[seams], pixels[seams - 1]).mean(axis=1))
    rows["change"] = change
    rows["is_repeat"] = ~begins & ~begins_group(rows["hash"])
    rows["previous_time"] = np.where(begins, rows["time"], np.roll(rows["time"], 1))
    rows["begins_episode"] = begins | begins_group(rows["episode"])
    rows["is_jump"] = _is_jump(change, rows["begins_episode"])
    rows["previous_jump"] = np.roll(np.where(rows["is_jump"], change, 0), 1) * ~begins
    rows["is_blank"] = rows["flags"] & schema.BLANK != 0
    rows["shows_nothing"] = rows["flags"] & (schema.BLANK | schema.HAS_NAN) != 0
    return (rows if is_fresh.all() else select(rows, is_fresh)), new_tail


def digest_frames(frames: Columns, source: int, before: Digest | None) -> Digest:
    rows, tail = measure(frames, before)
    is_blank, is_picture = rows["is_blank"], ~rows["shows_nothing"]
    is_still = rows["is_repeat"] & is_picture & ~rows["begins_episode"]
    is_flat = (rows["detail"] <= MAX_DETAILS_WHEN_FLAT) & is_picture
    is_flat &= rows["flags"] & schema.HAS_INF == 0
    masks = {BLANK: is_blank, STILL: is_still, FLAT: is_flat}
    state_spans = [spans(state, rows, mask) for state, mask in masks.items()]
    return {
        digests.LAST_FRAMES: tail,
        digests.FRAME_SPANS: concatenate(state_spans),
        digests.FRAME_EPISODES: _episodes(rows, is_still),
        digests.FRAME_BINS: _bins(rows),
        digests.FRAME_HISTOGRAM: _histogram(rows, is_picture & ~rows["is_repeat"]),
        digests.FRAME_JUMPS: _largest_jumps(rows),
    }


def spans(state: int, rows: Columns, mask: Array) -> Columns:
    """Returns the runs of measured frames in which the mask holds, as rows of FRAME_SPANS."""
    first, last = runs(mask, begins_group(rows["stream"], rows["key"], rows["episode"]))
    return {
        "state": np.full(len(first), state, np.int8),
        **_span_columns(rows, first, last),
        "hash": rows["hash"][first],
        "brightness": rows["brightness"][first],
        "is_sudden": rows["is_jump"][first],
        "previous_jump": rows["previous_jump"][first],
        "is_grainy": _is_grainy(rows["sketch"][first]),
        "previous_time": seconds(rows["previous_time"][first]),
    }


def _span_columns(rows: Columns, first: Array, last: Array) -> Columns:
    return {
        "stream": rows["stream"][first],
        "key": rows["key"][first].astype(np.int64),
        "episode": rows["episode"][first].astype(np.int64),
        "first_step": rows["step"][first].astype(np.int64),
        "last_step": rows["step"][last].astype(np.int64),
        "index": rows["index"][first],
        "count": last - first + 1,
        "start": seconds(rows["time"][first]),
        "end": seconds(rows["time"][last]),
    }


def _episodes(rows: Columns, is_still: Array) -> Columns:
    first, last = bounds(begins_group(rows["stream"], rows["key"], rows["episode"]))
    return {
        **_span_columns(rows, first, last),
        "repeats": reduce_groups(np.add, is_still.astype(np.int64), first),
        "blanks": reduce_groups(np.add, rows["is_blank"].astype(np.int64), first),
        "widest": reduce_groups(np.maximum, rows["spread"], first),
        "is_stale": (rows["is_repeat"] & rows["begins_episode"] & ~rows["shows_nothing"])[first],
        "first_hash": rows["hash"][first],
        "fingerprint": fingerprints(rows["hash"], rows["step"], first),
    }


def _bins(rows: Columns) -> Columns:
    images = int(begins_group(rows["stream"], rows["key"]).sum())
    size = max(1, len(rows["time"]) // max(BINS_PER_SEGMENT, images))
    first, last = bounds(begins_group(rows["stream"], rows["key"], rows["index"] // size))
    return {
        "stream": rows["stream"][first],
        "key": rows["key"][first].astype(np.int64),
        "start": seconds(rows["time"][first]),
        "end": seconds(rows["time"][last]),
        "count": last - first + 1,
        "darkest": reduce_groups(np.minimum, rows["brightness"], first),
        "brightest": reduce_groups(np.maximum, rows["brightness"], first),
        "least_change": reduce_groups(np.minimum, rows["change"], first),
        "most_change": reduce_groups(np.maximum, rows["change"], first),
    }


def _histogram(frames: Columns, mask: Array) -> Columns:
    """Counts the values of MEASURES. One more measure is the change at an episode's start."""
    rows = {name: frames[name][mask] for name in ("stream", "key", "begins_episode", *MEASURES)}
    begins = begins_group(rows["stream"], rows["key"])
    first, image = np.flatnonzero(begins), np.cumsum(begins) - 1
    slots = (len(MEASURES) + 1) * 256
    cells = [image * slots + number * 256 + rows[name] for number, name in enumerate(MEASURES)]
    cells[-1] = cells[-1] + 256 * rows["begins_episode"]
    counts = np.bincount(np.concatenate(cells))
    filled = np.flatnonzero(counts)
    return {
        "stream": rows["stream"][first][filled // slots],
        "key": rows["key"][first][filled // slots].astype(np.int64),
        "measure": filled % slots // 256,
        "value": filled % 256,
        "count": counts[filled],
    }


def _largest_jumps(rows: Columns) -> Columns:
    """Returns the largest changes within episodes, and apart from them those between episodes."""
    change = np.where(rows["shows_nothing"] | np.roll(rows["shows_nothing"], 1), 0, rows["change"])
    chosen = []
    for mask in (rows["begins_episode"], ~rows["begins_episode"]):
        candidates = np.flatnonzero(mask)
        largest = candidates[np.argsort(change[candidates], kind="stable")[-MAX_JUMP_ROWS:]]
        chosen.append(largest[change[largest] > 0])
    picked = np.sort(np.concatenate(chosen))
    return {
        **_span_columns(rows, picked, picked),
        "change": rows["change"][picked],
        "rough_down": rows["rough_down"][picked],
        "rough_down_before": rows["rough_down_before"][picked],
        "begins_episode": rows["begins_episode"][picked],
        "previous_time": seconds(rows["previous_time"][picked]),
    }


def _is_jump(change: Array, begins_episode: Array) -> Array:
    """Returns whether a frame changes far more than any of the few before it did."""
    within = np.where(begins_episode, 0, change).astype(np.int16)
    recent = np.zeros(len(change), np.int16)
    for distance in range(1, JUMP_HISTORY_FRAMES + 1):
        np.maximum(recent[distance:], within[:-distance], out=recent[distance:])
    is_jump: Array = within >= np.maximum(JUMP_LEVELS, JUMP_FACTOR * recent)
    return is_jump


def _distance(one: Array, other: Array) -> Array:
    distance: Array = np.maximum(one, other) - np.minimum(one, other)
    return distance


def _roughness(pixels: Array, neighbours: Array) -> Array:
    """Returns the mean clipped distance between neighbours, in quarter levels."""
    total = np.minimum(_distance(pixels, neighbours), MAX_ROUGHNESS_LEVELS).sum(
        axis=1, dtype=np.uint16
    )
    quarters: Array = (total * 4 // SKETCH_POINTS).astype(np.uint8)
    return quarters


def _detail(pixels: Array) -> Array:
    """Returns how many points stand out from the background. Points cycle through 3 channels."""
    channels = np.ascontiguousarray(pixels.T).reshape(SKETCH_POINTS // 3, 3, -1)
    one, two, three = channels[4], channels[8], channels[12]
    median = np.maximum(np.minimum(one, two), np.minimum(np.maximum(one, two), three))
    points: Array = (_distance(channels, median) > DETAIL_LEVELS).sum(axis=(0, 1), dtype=np.uint8)
    return points


def _is_grainy(sketches: Array) -> Array:
    """Returns whether most points differ from their neighbours, about as much as from far ones."""
    pixels = sketches[:, :SKETCH_POINTS]
    near = _distance(pixels, sketches[:, SKETCH_POINTS : 2 * SKETCH_POINTS])
    far = _distance(pixels, np.roll(pixels, 3, axis=1))  # the same channel
    most_differ = np.count_nonzero(near, axis=1) > SKETCH_POINTS // 2
    is_grainy: Array = most_differ & (2 * near.sum(axis=1) >= far.sum(axis=1))
    return is_grainy


def _unpainted(pixels: Array) -> Array:
    """Returns how many points at the top or at the bottom of the frame are black."""
    is_painted = pixels != 0
    longest = np.maximum(is_painted.argmax(axis=1), is_painted[:, ::-1].argmax(axis=1))
    points: Array = np.where(is_painted.any(axis=1), longest, SKETCH_POINTS).astype(np.uint8)
    return points
