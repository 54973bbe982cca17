"""Hashes and checks the observations of one stream, and holds its episode and step."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from stepscope.probes.observations import arrays, plain_values
from stepscope.probes.observations.arrays import hash_of
from stepscope.probes.observations.frame_retention import FrameRetention
from stepscope.probes.observations.image_layout import ImageLayout
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.plain_values import MAX_ENTRIES, UNKNOWN
from stepscope.probes.observations.source import Source
from stepscope.store import schema
from stepscope.store.schema import Array

# Aliasing is looked for by address on this many first observations, and by identity afterwards.
MAX_ADDRESS_CHECKS = 4
# What lies deeper, or beyond so many parts of one stream, is left unhashed.
MAX_DEPTH = 32
MAX_PARTS = 4096
# Of the parts that cannot be hashed, so many are named.
MAX_UNCHECKED_KEYS = 8
# A longer list of numbers is hashed as one array.
MAX_LIST_OF_PARTS = 16

_pack_number = struct.Struct("<d").pack
_pack_hashes = struct.Struct("<QQ").pack
_ndarray = np.ndarray
_TEXTS = (str, np.str_)


class Track:
    """The state of one stream: a single env, one env of a vector env, or one agent."""

    __slots__ = (
        "__weakref__", "_retentions", "_unchecked_keys", "enclosing", "episode", "faulty_keys",
        "flags", "images", "member", "numbers_left", "observation", "parts_left", "rendered",
        "source", "start", "step",
    )  # fmt: skip

    def __init__(self, source: Source, member: int = 0) -> None:
        self.source = source
        self.member = member
        self.episode = -1
        self.step = self.start = self.flags = 0
        self.faulty_keys: dict[str, str] = {}  # where each sort of problem was last seen
        self.images: list[ImageTrack] = []
        self._retentions: dict[int, FrameRetention] = {}
        self._unchecked_keys: set[str] = set()
        self.enclosing: list[int] = []  # the ids of the containers around the part being hashed
        self.parts_left = MAX_PARTS
        self.numbers_left = 0  # that may still be read from lists, in this observation
        self.observation = Part(self, "")
        self.rendered = Part(self, "render")

    def observe(self, observation: object, start: int, member: int | None = None) -> int:
        """Returns the observation's hash. Sets `flags`, and records each image in it."""
        self.start = start
        self.flags = 0
        digest = self.observation.digest(observation, member)
        if digest is None:
            self.flags |= schema.NO_HASH
            return 0
        return digest

    def observe_render(self, frame: object, start: int) -> int:
        """Does as `observe`, for what `render` returned."""
        self.start = start
        self.flags = 0
        if isinstance(frame, list) and frame:  # "rgb_array_list" gives the frames since last time
            frame = frame[-1]
        has_picture = self.rendered.image is not None or not isinstance(frame, (str, type(None)))
        digest = self.rendered.digest(frame, None) if has_picture else None
        if digest is None:
            self.flags |= schema.NO_HASH
        return digest or 0

    def note_unchecked(self, reason: str, key: str, **facts: object) -> None:
        if key not in self._unchecked_keys and len(self._unchecked_keys) < MAX_UNCHECKED_KEYS:
            self._unchecked_keys.add(key)
            self.source.note_unchecked(reason, key or None, **facts)

    def add_image(self, name: str, like: Array) -> ImageTrack | None:
        """Begins to track an array as an image. Returns None if it is none, or goes unchecked."""
        source = self.source
        is_checked = source.members is None or self.member < source.frame_members
        layout = ImageLayout.of(like) if is_checked else None
        if layout is None:
            return None
        key = source.image_key(name, like)
        if key in self._retentions:
            self._retentions[key].reshaped()
        else:
            self._retentions[key] = FrameRetention(source, self.member, key, self.start)
        self.images.append(ImageTrack(name, layout, like, self._retentions[key]))
        return self.images[-1]


class Part:
    """One place in an observation: all of it, or what lies under one key or index."""

    __slots__ = (
        "_address_checks", "_digest", "_first_layout", "_key", "_layout", "_parts", "_previous",
        "_reshaped", "_track", "dtype", "exponents", "image", "is_aliased", "nbytes", "salt",
        "shape",
    )  # fmt: skip

    def __init__(self, track: Track, key: str) -> None:
        self._track = track
        self._key = key
        self.salt = hash_of(key.encode(errors="replace"))
        self._parts: dict[object, Part] = {}
        self._layout: object = None  # a shape, a number of entries, "text" or "None"
        self._first_layout: object = None
        self._reshaped = 0
        self._previous: Array | None = None
        self._digest = 0
        self._address_checks = MAX_ADDRESS_CHECKS
        self.shape: tuple[int, ...] | None = None
        self.dtype: np.dtype[Any] | None = None
        self.exponents: slice | None = None
        self.image: ImageTrack | None = None
        self.is_aliased = False
        self.nbytes = 0

    def digest(self, value: Any, member: int | None) -> int | None:
        """Returns the hash of `value`, or of row `member` of a batch; None if it has none."""
        if member is not None or type(value) is not _ndarray:
            return self._digest_other(value, member)
        if value.shape != self.shape or value.dtype != self.dtype:
            self._learn_array(value)
        if self._reshaped:
            self._track.flags |= self._reshaped
        previous = self._previous
        shares_memory = previous is not None and (
            value is previous
            or (
                (self._address_checks > 0 or value.base is previous.base is not None)
                and self._has_address_of(value, previous)
            )
        )
        if self.image is not None:
            digest = self._digest_image(self.image, value, shares_memory or self.is_aliased)
        elif value.dtype.hasobject:
            return self._digest_parts(value.ravel(), None, id(value))
        else:
            digest = self._digest_numbers(value)
        track = self._track
        bounds = track.source.bounds.get(self._key)
        # An image on a wrong scale is so from its episode's start.
        is_compared = bounds and value.shape == bounds.shape and not (self.image and track.step)
        if bounds and is_compared and value.dtype.kind in "fiu" and bounds.is_far(value):
            track.source.note_far(track.member, track.episode, track.step, self._key, value)
        if shares_memory and digest != self._digest:
            self.is_aliased = True
            self._flag(schema.ALIASED, "aliased", "")
        self._previous = None if self.is_aliased else value
        self._digest = digest
        return digest

    def fits(self, value: Any) -> bool:
        """Whether `value` is laid out like what was here last."""
        if self._parts:
            if type(value) not in plain_values.TYPES:
                value = plain_values.convert(value, copy_gpu=False)
            if not isinstance(value, (dict, tuple, list)) or len(value) != len(self._parts):
                return False
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return all(key in self._parts and self._parts[key].fits(item) for key, item in items)
        return self.shape is None or getattr(value, "shape", ()) == self.shape

    def _has_address_of(self, value: Array, previous: Array) -> bool:
        self._address_checks -= 1
        here, there = (array.__array_interface__["data"][0] for array in (value, previous))
        return value.size > 0 and here == there

    def _digest_image(self, image: ImageTrack, frame: Array, is_borrowed: bool) -> int:
        track = self._track
        image.seen_at = track.start
        digest = image.record(frame, is_borrowed, track.start, track.episode, track.step)
        if image.flags & (schema.HAS_NAN | schema.HAS_INF):
            self._flag(image.flags & (schema.HAS_NAN | schema.HAS_INF), "non_finite", "")
        return digest

    def _digest_numbers(self, array: Array) -> int:
        exponents = self.exponents
        if exponents is not None:
            data = array.tobytes()
            suspects = data[exponents]
            if 127 not in suspects and 255 not in suspects:
                return hash_of(data)
        flags = arrays.non_finite_flags(array)
        if flags:
            self._flag(flags, "non_finite", "")
        if array.dtype.kind in "fiub":
            return hash_of(np.ascontiguousarray(array))
        return hash_of(array.tobytes())

    def _digest_other(self, given: Any, member: int | None) -> int | None:
        value = given
        if type(value) not in plain_values.TYPES:
            value = plain_values.convert(given, self._track.source.options.copy_gpu)
            if value is UNKNOWN:
                self._note_opaque(given)
                return None
        if isinstance(value, _ndarray):
            if member is None:
                return self.digest(value, None)
            return self.digest(value[member], None) if value.ndim and member < len(value) else None
        if isinstance(value, (float, int)):
            self._learn(())
            self._track.flags |= self._reshaped
            if isinstance(value, int):
                return hash_of(b"%x" % value)
            if not math.isfinite(value):
                self._flag(schema.HAS_NAN if value != value else schema.HAS_INF, "non_finite", "")
            return hash_of(_pack_number(value))
        if value is None or isinstance(value, (str, bytes)):
            self._learn("None" if value is None else "text")
            self._track.flags |= self._reshaped
            return hash_of(repr(value).encode(errors="replace"))
        # In a batch, a list or a tuple of texts has one entry for each env.
        if member is not None and (
            type(value) is list or (type(value) is tuple and value and type(value[0]) in _TEXTS)
        ):
            return self.digest(value[member], None) if member < len(value) else None
        return self._digest_parts(value, member, id(given))

    def _digest_parts(self, value: Any, member: int | None, identity: int) -> int | None:
        track = self._track
        if identity in track.enclosing or len(track.enclosing) >= MAX_DEPTH:
            track.note_unchecked("too_deep", self._key)
            return None
        if not track.enclosing:
            track.numbers_left = plain_values.MAX_LIST_NUMBERS
        if member is None and len(value) > MAX_LIST_OF_PARTS and type(value) is not dict:
            is_listed = type(value) is _ndarray and len(value) <= track.numbers_left
            array = plain_values.as_numbers(
                value.tolist() if is_listed else value, track.numbers_left
            )
            if array is not None:
                track.numbers_left -= array.size
                return self.digest(array, None)
        if len(value) != self._layout:
            self._learn(len(value))
        track.flags |= self._reshaped
        track.enclosing.append(identity)
        try:
            return self._sum_of_parts(value, member)
        finally:
            track.enclosing.pop()

    def _sum_of_parts(self, value: Any, member: int | None) -> int | None:
        """Returns a sum, so that the order of a dict's keys does not matter."""
        track = self._track
        total: int | None = 0
        for key, item in value.items() if type(value) is dict else enumerate(value):
            part = self._parts.get(key)
            if part is None:
                if len(self._parts) >= MAX_ENTRIES or not track.parts_left:
                    detail = f"{type(value).__name__} with too many entries"
                    track.note_unchecked("unhashable", self._key, detail=detail)
                    return None
                track.parts_left -= 1
                name = f"{self._key}/{plain_values.name_of(key)}".lstrip("/")
                part = self._parts[key] = Part(track, name)
            digest = part.digest(item, member)
            if digest is None or total is None:
                total = None
            else:
                total += hash_of(_pack_hashes(digest, part.salt))
        return None if total is None else total & 0xFFFFFFFFFFFFFFFF

    def _note_opaque(self, value: Any) -> None:
        track = self._track
        if type(value) is object or self is track.rendered:  # none was given, or it is a figure
            return
        if not track.source.options.copy_gpu and plain_values.is_on_device(value):
            track.source.note_unchecked("on_device", detail="observations")
        else:
            track.note_unchecked("unhashable", self._key, detail=type(value).__name__)

    def _learn_array(self, array: Array) -> None:
        if self._first_layout is None:
            self._flag(0, "size", str(array.nbytes))  # tells a replay buffer from a leak
        self._learn(array.shape)
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        is_small = array.nbytes <= arrays.MAX_SMALL_ARRAY_BYTES
        self.exponents = arrays.exponent_bytes(array.dtype) if is_small else None
        if self.image is not None:
            self._track.images.remove(self.image)
        self.image = self._track.add_image(self._key or "observation", array)

    def _learn(self, layout: object) -> None:
        if layout == self._layout:
            return
        self._layout, self.shape = layout, None
        if self._first_layout is None:
            self._first_layout = layout
        self._reshaped = 0 if layout == self._first_layout else schema.RESHAPED
        if self._reshaped:
            change = f"from {_describe(self._first_layout)} to {_describe(layout)}"
            self._flag(schema.RESHAPED, "reshaped", change)

    def _flag(self, flags: int, problem: str, detail: str) -> None:
        self._track.flags |= flags
        self._track.faulty_keys[problem] = self._key or "observation"
        self._track.source.note(self._track.member, problem, self._key or "observation", detail)


def _describe(layout: object) -> str:
    return f"{layout} entries" if isinstance(layout, int) else str(layout)
