"""Turns the rows of a live segment into the columns of a sealed one."""

from __future__ import annotations

import numpy as np

from stepscope.store import schema, sketches
from stepscope.store.schema import Array, Columns
from stepscope.store.stacks import NS_PER_TICK

UNKNOWN_GAP = -1
_MEMBER_MASK = (1 << schema.MEMBER_BITS) - 1


def decode(
    table: str, rows: Array, source: int, clock_offset: int, *, to_seal: bool = False
) -> Columns:
    """Returns the columns. `clock_offset` takes the monotonic clock to Unix nanoseconds.

    Frames have the measures of their sketches, and only those `to_seal` the sketches too.
    """
    if table == "tape":
        return {"word": rows.view("<u8")}
    extra: Columns = {}
    if table == "calls":
        is_call = rows["kind"] != schema.ANCHOR
        extra["gap"] = _gaps(rows)[is_call]
        rows = rows[1:] if is_call[1:].all() and not is_call[:1].all() else rows[is_call]
    names = rows.dtype.names or ()
    columns: Columns = {"time": rows["start"] + clock_offset}
    if "end" in names:
        columns["duration"] = rows["end"] - rows["start"]
    if "member" in names:
        member = rows["member"].astype(np.int64)
        if table == "calls":
            is_batch = rows["flags"] & schema.BATCH != 0
            extra["transitions"] = _transitions(rows)
            member = np.where(is_batch, _MEMBER_MASK, member)
        columns["stream"] = source + (member & _MEMBER_MASK)
    else:
        columns["source"] = np.full(len(rows), source, np.int64)
    for name in names:
        if name in ("terminated", "truncated", "graphics"):
            columns[name] = rows[name] != 0
        elif name not in ("start", "end", "member", "unused") and (
            name != "kind" or table in ("calls", "signals")
        ):
            columns[name] = np.ascontiguousarray(rows[name])
    if table == "frames":
        columns["sketch"] = columns["sketch"].view(np.uint8).reshape(-1, schema.SKETCH_BYTES)
        extra = {**_brightness_and_change(columns), **sketches.measured(columns)}
        if not to_seal:
            del columns["sketch"]
    if table == "stacks" and not to_seal:
        return with_span_times(columns)
    return {**columns, **extra}


def with_span_times(columns: Columns) -> Columns:
    """Gives each row of `stacks` its own time. Stored, those that follow each other share one."""
    columns = dict(columns)
    duration = columns.pop("ticks").astype(np.int64) * NS_PER_TICK
    begins = np.arange(len(duration)) == 0
    for name in ("time", "pid", "thread"):
        begins[1:] |= columns[name][1:] != columns[name][:-1]
    before = np.cumsum(duration) - duration
    before -= before[begins][np.cumsum(begins) - 1]
    return {**columns, "time": columns["time"] + before, "duration": duration}


def decode_timing(rows: Array, clock_offset: int) -> Columns:
    """Returns only the columns of `calls` that tell of progress and timing, at far less cost.

    Of the rows of one vector call, only the first has its gap; the others have none above 0.
    """
    starts, ends = rows["start"], rows["end"]
    gaps = np.empty(len(rows), np.int64)
    gaps[:1] = UNKNOWN_GAP
    np.subtract(starts[1:], ends[:-1], out=gaps[1:])
    first = int(len(rows) > 0 and rows["kind"][0] == schema.ANCHOR)
    columns = {name: rows[name] for name in ("kind", "episode", "step")}
    columns.update(
        time=starts + clock_offset, duration=ends - starts, gap=gaps, transitions=_transitions(rows)
    )
    return {name: values[first:] for name, values in columns.items()} if first else columns


def batch_stream(source: int) -> int:
    """Returns the id of the source's stream that has one row a batch."""
    return source + _MEMBER_MASK


def source_of(stream: int) -> int:
    return stream & ~_MEMBER_MASK


def _transitions(calls: Array) -> Array:
    transitions: Array = (calls["kind"] == schema.STEP).astype(np.uint32)
    is_batch = calls["flags"] >= schema.BATCH  # the highest bit
    np.multiply(transitions, calls["member"], out=transitions, where=is_batch)
    return transitions


def _gaps(rows: Array) -> Array:
    """Returns the time since the previous call returned. The rows of a vector call share it."""
    starts, ends = rows["start"], rows["end"]
    gaps = np.full(len(rows), UNKNOWN_GAP, np.int64)
    gaps[1:] = starts[1:] - ends[:-1]
    begins_call = np.ones(len(rows), bool)
    begins_call[1:] = (starts[1:] != starts[:-1]) | (ends[1:] != ends[:-1])
    gaps[1:] = np.maximum(gaps[1:], 0)
    if begins_call.all():
        return gaps
    shared: Array = gaps[np.flatnonzero(begins_call)][np.cumsum(begins_call) - 1]
    return shared


def _brightness_and_change(columns: Columns) -> Columns:
    """Returns each sketch's mean level, and mean distance from the same image's previous one."""
    pixels = columns["sketch"][:, : schema.SKETCH_POINTS]
    order = np.lexsort((columns["key"], columns["stream"]))
    ordered = pixels[order]
    same_image = (np.diff(columns["stream"][order]) == 0) & (np.diff(columns["key"][order]) == 0)
    change = np.zeros(len(order), np.uint8)
    change[order[1:]] = sketches.change(ordered[1:], ordered[:-1]) * same_image
    brightness = pixels.sum(axis=1, dtype=np.uint16) / schema.SKETCH_POINTS
    return {"brightness": brightness.round().astype(np.uint8), "change": change}
