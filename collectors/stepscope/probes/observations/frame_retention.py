"""Chooses the whole frames to keep: those on both sides of an onset, and the latest few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from zlib import adler32

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope.store import schema
from stepscope.store.schema import Array

if TYPE_CHECKING:
    from stepscope.probes.observations.track import Track

# A span is looked at again each time it has lasted this many times longer. Each length has its
# own allowance, so that hours of harmless flicker leave room for the real fault.
MILESTONE_FACTOR = 4
FIRST_FROZEN_MILESTONE = 4
# Onsets of one sort that are all kept. After these, the 64th, the 128th and so on.
ALLOWANCE = 32
BRIEF_ALLOWANCE = 8
SMALL_ALLOWANCE = 4
# The ring gets a frame at most this often, and less often for large frames, which holds the
# copying to a fraction of a percent of the run's time.
RING_NS = 40_000_000
RING_NS_PER_BYTE = 60
# Where this many steps pass between two copies, the ring shows no sequence, and waits longer.
FAST_STREAM_STEPS = 32
FAST_RING_NS = 200_000_000
# Frames for the timeline are kept this far apart, and further as the stream ages.
KEYFRAME_NS = 2_000_000_000
KEYFRAME_AGE_DIVISOR = 8
KEYFRAME_MEMBERS = 4
# Frames are copied until the check for reused buffers has had this many to go by.
COPIED_FIRST_FRAMES = 4
# A new look flips this many of the sketch's high bits, beyond twice what usually flips.
ABRUPT_BITS = 24
# A sketch whose sum has moved further than this is looked at closely: more in a lively scene.
CALM_BAND_PER_FLIP = 12
WIDEST_CALM_BAND = 1500

_HIGH_BITS = int.from_bytes(b"\xe0" * schema.SKETCH_BYTES, "big")
_NEIGHBOURS = (1 << 16 * schema.SKETCH_POINTS) - 1
_SHIFT = 8 * schema.SKETCH_POINTS
_count_bits: Callable[[int], int] = getattr(int, "bit_count", lambda bits: bin(bits).count("1"))
_from_bytes = int.from_bytes
_hash: Any = xxh3_64_intdigest

Held = tuple[Array, int]


class FrameRetention:
    """Holds frames by reference, which costs nothing, and checks their hash before it saves one."""

    __slots__ = (
        "_bits", "_born", "_copies_left", "_evidence", "_faulty_frames", "_keep_next", "_key",
        "_milestone", "_next_keyframe", "_next_ring", "_onsets", "_ring_step", "_track",
        "_usual_flips", "before", "calm_until", "highest_level", "last", "lowest_level",
        "repeats_to_report",
    )  # fmt: skip

    def __init__(self, track: Track, key: int) -> None:
        self._track = track
        self._key = key
        self._evidence = track.source.recorder.evidence
        self.last: Held | None = None
        self.before: Held | None = None
        self._copies_left = COPIED_FIRST_FRAMES
        self._faulty_frames = 0
        self._milestone = self.repeats_to_report = FIRST_FROZEN_MILESTONE
        # Until then, and while a sketch sums to between these levels, `changed` need not be told.
        self.calm_until = self.lowest_level = self.highest_level = 0
        self._keep_next = False
        self._bits = 0
        self._usual_flips = 8.0 * schema.SKETCH_BYTES
        self._onsets: Counter[tuple[str, int]] = Counter()
        self._born = track.start
        self._next_ring = self._next_keyframe = self._ring_step = 0

    @classmethod
    def of(cls, track: Track, key: int) -> FrameRetention:
        """An image keeps its keeper when its shape changes, and that change is an onset too."""
        keeper = track.keepers.get(key)
        if keeper is None:
            keeper = track.keepers[key] = cls(track, key)
            track.source.on_failure.append(keeper.keep_latest)
            if track.member < KEYFRAME_MEMBERS:
                track.source.on_close.append(keeper.keep_latest)
        else:
            keeper.interrupted()
        return keeper

    def changed(
        self, held: Held, sketch: bytes, flags: int, is_borrowed: bool, is_reset: bool
    ) -> None:
        if is_borrowed or self._copies_left:
            held = self._copy(held[0]), held[1]
        if not self._faulty_frames:
            self.before = self.last
        self.last = held
        self.calm_until = 0
        if flags & (schema.BLANK | schema.HAS_NAN):
            if not self._faulty_frames:
                self._milestone = self.repeats_to_report = 1
            self._lasted("blank", self._faulty_frames + 1)
            return
        self._faulty_frames = 0
        self._milestone = self.repeats_to_report = FIRST_FROZEN_MILESTONE
        if self._keep_next:
            self._keep_next = False
            self._keep(held)
        self._check_look(sketch, is_reset)
        if self._track.start >= self._next_ring:
            self._keep_recent(*held)
        if not self._copies_left:
            self.calm_until = self._next_ring

    def repeated(self, repeats: int) -> None:
        self.calm_until = 0
        if self._faulty_frames:
            self._lasted("blank", self._faulty_frames + 1)
        elif repeats >= self._milestone:
            self._lasted("frozen", repeats)
            self.repeats_to_report = self._milestone

    def _check_look(self, sketch: bytes, is_reset: bool) -> None:
        """Against the last sketch, for a new look, and against its own neighbours, for noise."""
        bits = _from_bytes(sketch[: schema.SKETCH_BYTES], "big") & _HIGH_BITS
        flips = _count_bits(bits ^ self._bits) + _count_bits((bits ^ bits >> _SHIFT) & _NEIGHBOURS)
        self._bits = bits
        usual = self._usual_flips
        if flips > 2 * usual + ABRUPT_BITS:
            self._onset("abrupt", is_reset, SMALL_ALLOWANCE if is_reset else ALLOWANCE, True)
        self._usual_flips = flips if self._copies_left > 0 else 0.9 * usual + 0.1 * flips
        level = adler32(sketch) & 0xFFFF  # the sum of its bytes
        band = min(WIDEST_CALM_BAND, CALM_BAND_PER_FLIP * (self._usual_flips + ABRUPT_BITS))
        self.lowest_level, self.highest_level = level - int(band), level + int(band)

    def interrupted(self) -> None:
        self.calm_until = 0
        if self._is_allowed("reshaped", 0, ALLOWANCE):
            self._keep(self.last)
            self._keep_next = True

    def keep_latest(self) -> None:
        if self._is_allowed("latest", 0, SMALL_ALLOWANCE):
            self._keep(self.before, speculative=True)
            self._keep(self.last, speculative=True)

    def _copy(self, frame: Array) -> Array:
        """Counts the first copies down to none, unless the frame's memory may be freed under us."""
        if self._copies_left > 0:
            self._copies_left = self._copies_left - 1 if _owns_memory(frame) else -1
            if self._copies_left < 0:
                self._usual_flips = 2.0 * schema.SKETCH_POINTS
        return frame.copy()

    def _lasted(self, reason: str, length: int) -> None:
        if reason == "blank":
            self._faulty_frames = length
        if length >= self._milestone:
            is_brief_repeat = reason == "frozen" and self._milestone == FIRST_FROZEN_MILESTONE
            allowance = BRIEF_ALLOWANCE if is_brief_repeat else ALLOWANCE
            self._onset(reason, self._milestone, allowance, speculative=is_brief_repeat)
            self._milestone *= MILESTONE_FACTOR

    def _onset(self, reason: str, size: int, allowance: int, speculative: bool) -> None:
        if self._is_allowed(reason, size, allowance):
            self._keep(self.before, speculative)
            self._keep(self.last, speculative)
            self._keep_next = not speculative
            if not speculative and self.last and self._onsets[reason, size] <= SMALL_ALLOWANCE:
                for held in self._track.source.ring_frames(self._key):
                    self._keep(held, speculative=True)

    def _is_allowed(self, reason: str, size: int, allowance: int) -> bool:
        count = self._onsets[reason, size] = self._onsets[reason, size] + 1
        return count <= allowance or count & (count - 1) == 0

    def _keep_recent(self, frame: Array, digest: int) -> None:
        track, source = self._track, self._track.source
        members = min(source.members or 1, source.options.frame_envs)
        wait = max(RING_NS, RING_NS_PER_BYTE * frame.nbytes) * members
        if track.step - self._ring_step > FAST_STREAM_STEPS:
            wait = max(wait, FAST_RING_NS)
        self._next_ring, self._ring_step = track.start + wait, track.step
        if self._evidence.enabled:
            source.ring(self._key, frame).put(frame, digest)
        if track.start >= self._next_keyframe and track.member < KEYFRAME_MEMBERS:
            age = track.start - self._born
            self._next_keyframe = track.start + max(KEYFRAME_NS, age // KEYFRAME_AGE_DIVISOR)
            self._keep(self.last, speculative=True)

    def _keep(self, held: Held | None, speculative: bool = False) -> None:
        if held is None:
            return
        if _hash(held[0]) == held[1]:
            self._evidence.keep(held[0], held[1], speculative)
        else:
            self._copies_left = -1  # Someone writes into returned frames: copy from now on.


def _owns_memory(frame: Array) -> bool:
    """Whether holding the array keeps its memory alive. A view of a C buffer does not."""
    root: object = frame
    while (owner := root.obj if isinstance(root, memoryview) else _base(root)) is not None:
        root = owner
    if isinstance(root, np.ndarray):
        return bool(root.flags.owndata)
    return type(root).__name__ in ("bytes", "PyCapsule", "nb_ndarray", "Tensor")


def _base(value: object) -> object:
    return value.base if isinstance(value, np.ndarray) else None
