"""Sums up one segment of calls. Detectors and plots read these sums instead of every step."""

from __future__ import annotations

import numpy as np

from stepscope.store import schema
from stepscope.store.schema import Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.digests import Digest, episodes_digest, timing
from stepscope_app.data.grouping import (
    as_dict,
    begins_group,
    bounds,
    concatenate,
    reduce_groups,
    runs,
    seconds,
    select,
    sorted_by,
)

# The problem that a span of steps has.
NAN, INFINITY, REWARD, RESHAPED, ALIASED, STILL = range(6)
MIN_CALLS_PER_BIN = 8
COARSE_BINS_PER_SEGMENT = 8


def digest_calls(calls: Columns, source: int, before: Digest | None) -> Digest:
    digest = _digest_timing(calls, source, before)
    ordered = sorted_by(calls, "stream")
    steps = _transitions(ordered)
    is_repeat, digest[digests.LAST_HASHES] = _repeats(steps, before)
    digest[digests.CALL_EPISODES] = episodes_digest.sampled(
        _episodes(steps, is_repeat), has_parts=True
    )
    digest[digests.CALL_SPANS] = concatenate([_flagged(ordered), _spans(STILL, steps, is_repeat)])
    return digest


def all_episodes(calls: Columns, before: Digest | None) -> Columns:
    """Returns the segment's episodes, also those that its digest only sums up."""
    steps = _transitions(sorted_by(calls, "stream"))
    return _episodes(steps, _repeats(steps, before)[0])


def _transitions(calls: Columns) -> Columns:
    is_transition = (calls["kind"] == schema.STEP) | (calls["kind"] == schema.RESET)
    return calls if is_transition.all() else select(calls, is_transition)


def _digest_timing(calls: Columns, source: int, before: Digest | None) -> Digest:
    """Sums up the waits. The rows of one vector call share their times, and count as one."""
    first = np.flatnonzero(begins_group(calls["time"], calls["duration"]))
    is_step = _per_call(np.logical_or, calls["kind"] == schema.STEP, first)
    has_reset = _per_call(np.logical_or, calls["kind"] == schema.RESET, first)
    start, length, gap = (seconds(calls[name][first]) for name in ("time", "duration", "gap"))
    totals = before[digests.CALL_TOTALS] if before else _no_totals()
    facts = {name: calls[name][first] for name in ("stream", "episode", "step")}
    counted = {"steps": is_step, "calls": is_step | has_reset}
    for name, counts in counted.items():
        facts[f"{name}_before"] = totals[name][0] + np.cumsum(counts) - counts
    bin_of = np.arange(len(first)) // max(MIN_CALLS_PER_BIN, len(first) // timing.BINS_PER_SEGMENT)
    parts, waits, is_breakpoint = [], totals["waits"].copy(), begins_group(bin_of)
    for timer, mask in _timers(calls, first, is_step, has_reset).items():
        rows = np.flatnonzero(mask)
        if len(rows) or timer == timing.STEP:
            begin, wait = start[rows], length[rows]
            if timer in timing.GAPS:
                begin, wait = begin - gap[rows], gap[rows]
            part = timing.digest_waits(source, timer, begin, wait, bin_of[rows], facts, rows)
            slow = rows[part.slow["nth"]]
            is_breakpoint[np.maximum(slow - 1, 0)] = is_breakpoint[slow] = True
            part.slow["nth"] = part.slow["nth"] + waits[0, timer]
            waits[0, timer] += len(rows)
            parts.append(part)
    is_breakpoint[-1:] = True
    joined = timing.Waits.joined(parts)
    totals = {name: totals[name] + counts.sum() for name, counts in counted.items()}
    return {
        digests.CALL_BINS: joined.bins,
        digests.COARSE_CALL_BINS: _coarse(joined.bins),
        digests.CALL_HISTOGRAM: joined.histogram,
        digests.SLOW_CALLS: joined.slow,
        digests.PROGRESS: _progress(calls, source, first, np.flatnonzero(is_breakpoint)),
        digests.CALL_TOTALS: {**totals, "waits": waits},
    }


def _coarse(bins: Columns) -> Columns:
    nth = np.arange(len(bins["timer"])) // (timing.BINS_PER_SEGMENT // COARSE_BINS_PER_SEGMENT)
    first, last = bounds(begins_group(bins["timer"], nth))
    return {
        **{name: bins[name][first] for name in ("source", "timer", "start")},
        "end": bins["end"][last],
        "total": reduce_groups(np.add, bins["total"], first),
        "low": reduce_groups(np.minimum, bins["low"], first),
        "high": reduce_groups(np.maximum, bins["high"], first),
    }


def _no_totals() -> Columns:
    waits = np.zeros((1, timing.LAST_BUILTIN_TIMER), int)
    return {"steps": np.zeros(1, int), "calls": np.zeros(1, int), "waits": waits}


def _per_call(function: np.ufunc, values: Array, first: Array) -> Array:
    return values if len(first) == len(values) else reduce_groups(function, values, first)


def _timers(calls: Columns, first: Array, is_step: Array, has_reset: Array) -> dict[int, Array]:
    """Returns which calls have a wait at each timer."""
    is_timed = calls["flags"][first] & schema.NO_DURATION == 0
    is_render, has_gap = calls["kind"][first] == schema.RENDER, calls["gap"][first] >= 0
    is_reset = has_reset & ~is_step
    return {
        timing.STEP: is_step & is_timed & ~has_reset,
        timing.STEP_WITH_RESET: is_step & is_timed & has_reset,
        timing.RESET: is_reset & is_timed,
        timing.RENDER: is_render,
        timing.GAP: has_gap & (is_step | is_render),
        timing.GAP_BEFORE_RESET: has_gap & is_reset,
    }


def _progress(calls: Columns, source: int, first: Array, breakpoints: Array) -> Columns:
    """Returns the steps and resets up to each breakpoint. Between two, steps come evenly."""
    last_rows = np.append(first[1:], len(calls["time"]))[breakpoints] - 1
    progress = {
        "source": np.full(len(breakpoints), source, np.int64),
        "time": seconds(calls["time"][last_rows] + calls["duration"][last_rows]),
    }
    for name, counts in ("steps", calls["transitions"]), ("resets", calls["kind"] == schema.RESET):
        progress[name] = np.diff(np.cumsum(counts, dtype=np.int64)[last_rows], prepend=0)
    return progress


def _repeats(steps: Columns, before: Digest | None) -> tuple[Array, Columns]:
    """Returns whether each observation equals the one before it, and each stream's last hash."""
    hashes, streams = steps["hash"], steps["stream"]
    first, last = bounds(begins_group(streams))
    previous = np.roll(hashes, 1)
    known = as_dict(before[digests.LAST_HASHES], "stream", "hash") if before else {}
    carried_over = [known.get(stream, 0) for stream in streams[first].tolist()]
    previous[first] = np.array(carried_over, np.uint64)
    known.update(zip(streams[last].tolist(), hashes[last].tolist(), strict=True))
    last_hashes = np.array(list(known.values()), np.uint64)
    tail = {"stream": np.array(list(known), np.int64), "hash": last_hashes}
    # A state that is NaN or misshapen is reported as that, however often it repeats.
    is_valid = steps["flags"] & (schema.NO_HASH | schema.HAS_NAN | schema.RESHAPED) == 0
    return (hashes == previous) & is_valid, tail


def _episodes(steps: Columns, is_repeat: Array) -> Columns:
    first, last = bounds(begins_group(steps["stream"], steps["episode"]))
    is_step = steps["kind"] == schema.STEP
    has_reward = steps["flags"] & schema.NO_REWARD == 0
    with np.errstate(invalid="ignore", over="ignore"):
        reward = reduce_groups(np.add, np.where(has_reward, steps["reward"], 0.0), first)
    begins_with_reset = ~is_step[first]
    return {
        "stream": steps["stream"][first],
        "episode": steps["episode"][first].astype(np.int64),
        "start": seconds(steps["time"][first]),
        "end": seconds(steps["time"][last] + steps["duration"][last]),
        "length": last - first + 1 - begins_with_reset,
        "last_step": steps["step"][last].astype(np.int64),
        "reward": reward,
        "lacks_reward": reduce_groups(np.logical_or, is_step & ~has_reward, first),
        "terminated": steps["terminated"][last],
        "truncated": steps["truncated"][last],
        "repeats": reduce_groups(np.add, (is_repeat & is_step).astype(np.int64), first),
        "is_stale": is_repeat[first] & begins_with_reset,
        "first_hash": np.where(begins_with_reset, steps["hash"][first], np.uint64(0)),
        "fingerprint": fingerprints(steps["hash"], steps["step"], first),
        **episodes_digest.standing_alone(steps["terminated"][last] | steps["truncated"][last]),
    }


def fingerprints(hashes: Array, steps: Array, first: Array) -> Array:
    """Returns a hash of each group of hashes. Those of an episode's parts add up to the whole's."""
    return reduce_groups(np.add, hashes * (2 * steps.astype(np.uint64) + np.uint64(1)), first)


def _flagged(calls: Columns) -> Columns:
    parts = []
    for is_render in (False, True):
        rows = (calls["kind"] == schema.RENDER) if is_render else calls["kind"] <= schema.STEP
        flags = calls["flags"]
        problems = {
            NAN: flags & schema.HAS_NAN != 0,
            INFINITY: flags & (schema.HAS_INF | schema.HAS_NAN) == schema.HAS_INF,
            REWARD: ~np.isfinite(calls["reward"]) & (flags & schema.NO_REWARD == 0),
            RESHAPED: flags & schema.RESHAPED != 0,
            ALIASED: flags & schema.ALIASED != 0,
        }
        parts += [
            _spans(problem, select(calls, rows), mask[rows], is_render)
            for problem, mask in problems.items()
            if (mask & rows).any()
        ]
    return concatenate([_spans(NAN, select(calls, slice(0)), np.zeros(0, bool)), *parts])


def _spans(problem: int, calls: Columns, mask: Array, is_render: bool = False) -> Columns:
    if problem == STILL:
        mask = mask & (calls["step"] > 0)
    if mask.any():
        first, last = runs(mask, begins_group(calls["stream"], calls["episode"]))
    else:
        first = last = np.zeros(0, np.intp)
    return {
        "problem": np.full(len(first), problem, np.int8),
        "is_render": np.full(len(first), is_render),
        "stream": calls["stream"][first],
        "episode": calls["episode"][first].astype(np.int64),
        "first_step": calls["step"][first].astype(np.int64),
        "last_step": calls["step"][last].astype(np.int64),
        "count": last - first + 1,
        "start": seconds(calls["time"][first]),
        "end": seconds(calls["time"][last] + calls["duration"][last]),
    }
