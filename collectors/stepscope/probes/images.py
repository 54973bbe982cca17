"""Hashes and sketches one image of one stream, step after step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any
from zlib import adler32

import numpy as np
from xxhash import xxh3_64_intdigest

from stepscope.probes import arrays
from stepscope.probes.contrast import Contrast
from stepscope.probes.image_layout import ImageLayout
from stepscope.probes.keeper import FrameKeeper
from stepscope.probes.stacks import Index, StackFinder
from stepscope.store import schema
from stepscope.store.schema import Array

if TYPE_CHECKING:
    from stepscope.probes.track import Track

_hash: Any = xxh3_64_intdigest
_pack_frame = schema.ROWS["frames"].pack_into
_FRAME_BYTES = schema.ROWS["frames"].size
_NON_FINITE = schema.HAS_NAN | schema.HAS_INF


class ImageTrack:
    def __init__(self, track: Track, name: str, layout: ImageLayout, like: Array) -> None:
        self._track = track
        self.name = name
        self._key = track.source.image_key(name, like)
        self._keeper = FrameKeeper.of(track, self._key)
        finder = StackFinder(like, layout)
        self._stack_finder = finder if finder.is_undecided else None
        self._newest: Index | None = None
        self._is_bytes = like.dtype.itemsize == 1 and like.dtype.kind != "i"
        self._set_layout(layout, like)
        self.digest = self.repeats = self.flags = self.seen_at = self._spread = 0
        self._sketch = b""
        self._shape, self._dtype = like.shape, like.dtype
        self._rows = track.source.frames
        self._bright = self._dark = 0
        self._tolerance = 0.0

    @property
    def is_simple(self) -> bool:
        """Whether `look_at_next` may be used."""
        return self._is_bytes and self._stack_finder is None

    def look_at_next(self, frame: Array, start: int, step: int) -> int:
        """As `look`, for the quick path. Raises, with nothing recorded, on any surprise."""
        last = self._keeper.last
        if (
            frame.shape != self._shape
            or frame.dtype is not self._dtype
            or (last and frame is last[0])
        ):
            raise ValueError
        self._track.start = start
        return self.look(frame, False, step)

    def look(self, frame: Array, is_borrowed: bool, step: int) -> int:
        """Record the frame, and give its hash. A borrowed frame is one that the env will reuse."""
        if not frame.flags.c_contiguous:
            frame, is_borrowed = np.ascontiguousarray(frame), False
        whole: int = _hash(frame)
        digest = whole
        track, keeper = self._track, self._keeper
        start = self.seen_at = track.start
        if self._stack_finder is not None:
            self._find_stack(self._stack_finder, frame)
        if self._newest is not None:
            frame, is_borrowed = frame[self._newest].copy(), False
            digest = _hash(frame)
        if digest == self.digest:
            self.repeats += 1
            if self.repeats >= keeper.repeats_to_report:
                keeper.repeated(self.repeats)
        else:
            self.digest = digest
            self.repeats = 0
            # As long as nothing is due and the frame looks like the one before, it is only held.
            is_calm = start < keeper.calm_until and not is_borrowed
            if is_calm:
                self._sketch = sketch = frame.take(self._indices).tobytes()
                is_calm = (
                    keeper.lowest_level < adler32(sketch) & 0xFFFF < keeper.highest_level
                    and frame.item(self._bright) - frame.item(self._dark) > self._tolerance
                )
            if is_calm:
                keeper.before, keeper.last = keeper.last, (frame, digest)
            else:
                self._look_closely(frame, is_borrowed, step)
        if self.flags & _NON_FINITE:
            track.flags |= self.flags & _NON_FINITE
            track.source.note(track.member, "non_finite", self.name, "")
        rows = self._rows
        offset = rows.offset
        if offset >= rows.limit:
            offset = rows.reserve()
        _pack_frame(
            rows.buffer, offset, start, digest, track.episode, step, self.repeats, track.member,
            self._sketch, self._key, self._spread, self.flags, schema.ROW,
        )  # fmt: skip
        rows.offset = offset + _FRAME_BYTES
        if not rows.mapped:
            rows.publish(offset, _FRAME_BYTES)
        return whole

    def _look_closely(self, frame: Array, is_borrowed: bool, step: int) -> None:
        contrast = self._contrast
        spread = contrast.spread(frame)
        self.flags = 0 if spread > contrast.tolerance else schema.BLANK
        self._spread = 255 if spread > 255 else math.ceil(spread)
        self._tolerance = contrast.tolerance
        self._bright, self._dark = contrast.witnesses[0]
        if self._is_bytes:
            self._sketch = frame.take(self._indices).tobytes()
        else:
            self._sketch_scaled(frame)
        self._keeper.changed((frame, self.digest), self._sketch, self.flags, is_borrowed, step == 0)
        if not self._is_bytes:
            self._keeper.calm_until = 0

    def _set_layout(self, layout: ImageLayout, like: Array) -> None:
        self._indices = layout.sketch_indices()
        self._contrast = Contrast(layout, like)

    def _find_stack(self, finder: StackFinder, frame: Array) -> None:
        newest = finder.newest_part(frame, is_reset=self._track.step == 0)
        layout = None if newest is None else ImageLayout.of(frame[newest])
        if layout is not None:
            self._newest = newest
            self._set_layout(layout, frame)
        if newest is not None or not finder.is_undecided:
            self._stack_finder = None

    def _sketch_scaled(self, frame: Array) -> None:
        non_finite = arrays.non_finite_flags(frame)
        if non_finite & schema.HAS_NAN:
            self.flags = 0  # It is reported as what it is, not as blank too.
        self.flags |= non_finite
        with np.errstate(all="ignore"):
            levels = (
                frame.take(self._indices).astype(float) - self._contrast.low
            ) * self._contrast.scale
            self._sketch = np.fmin(np.fmax(levels + 0.5, 0), 255).astype(np.uint8).tobytes()
