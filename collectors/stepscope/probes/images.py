"""Hashes and sketches one image of one stream, step after step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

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


class ImageTrack:
    __slots__ = (
        "_contrast", "_indices", "_is_bytes", "_keeper", "_key", "_newest", "_sketch", "_spread",
        "_stack_finder", "_track", "digest", "flags", "name", "repeats", "seen_at",
    )  # fmt: skip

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

    def look(self, frame: Array, is_borrowed: bool) -> int:
        """Record the frame, and give its hash. A borrowed frame is one that the env will reuse."""
        if not frame.flags.c_contiguous:
            frame, is_borrowed = np.ascontiguousarray(frame), False
        whole: int = _hash(frame)
        digest = whole
        track = self._track
        if self._stack_finder is not None:
            self._find_stack(self._stack_finder, frame)
        if self._newest is not None:
            frame, is_borrowed = frame[self._newest].copy(), False
            digest = _hash(frame)
        if digest == self.digest:
            self.repeats += 1
            self._keeper.repeated(self.repeats)
        else:
            contrast = self._contrast
            spread = contrast.spread(frame)
            self.flags = 0 if spread > contrast.tolerance else schema.BLANK
            self._spread = 255 if spread > 255 else math.ceil(spread)
            if self._is_bytes:
                self._sketch = frame.take(self._indices).tobytes()
            else:
                self._sketch_scaled(frame)
            self.digest = digest
            self.repeats = 0
            self._keeper.changed(frame, digest, self._sketch, self.flags, is_borrowed)
        if self.flags & (schema.HAS_NAN | schema.HAS_INF):
            track.flags |= self.flags & (schema.HAS_NAN | schema.HAS_INF)
            track.source.note(track.member, "non_finite", self.name, "")
        self.seen_at = track.start
        track.source.frames.append(
            track.start, digest, track.episode, track.step, self.repeats, track.member,
            self._sketch, self._key, self._spread, self.flags, schema.ROW,
        )  # fmt: skip
        return whole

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
