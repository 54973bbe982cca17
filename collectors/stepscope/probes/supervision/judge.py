"""Decides, step by step, whether a supervised env's observations are broken."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

from stepscope import rules
from stepscope.probes.envs.anomalies import FreezeTracker, fault_of_frame
from stepscope.probes.observations import arrays
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.track import Track
from stepscope.store import schema

NON_FINITE, FROZEN = "non_finite", "frozen_frames"
# An env that has come back by itself from blank frames may have this many times as many.
BRIEF_FACTOR = 3
_NOT_FINITE = schema.HAS_NAN | schema.HAS_INF


class Fault(NamedTuple):
    """Why an episode is cut short. `reason` is a kind of finding, or "timeout"."""

    reason: str
    detail: str
    bad_steps: int = 1
    stack: str = ""


class _Camera:
    """What one image has shown so far."""

    def __init__(self) -> None:
        self.freezes = FreezeTracker(is_patient=True)
        self.kind, self.frames, self.longest_brief, self.calls = "", 0, 0, 0

    def fault(self, image: ImageTrack, step: int) -> Fault | None:
        kind = fault_of_frame(image) if image.flags else ""
        if kind != self.kind:
            self.longest_brief = max(self.longest_brief, self.frames if step and not kind else 0)
            self.kind, self.frames = kind, 0
        self.frames += bool(kind)
        self.calls += 1
        if kind and self.frames == 1 and self.calls == 2:  # A game may open with a fade.
            self.longest_brief = rules.MAX_BRIEF_FRAMES
        if self.freezes.is_frozen(image, step):
            return Fault(FROZEN, f"{image.name} is frozen", image.repeats)
        if self.frames > max(rules.MAX_BRIEF_FRAMES, BRIEF_FACTOR * self.longest_brief):
            state = "blank" if kind == "blank_frames" else "damaged"
            return Fault(kind, f"{image.name} is {state}", self.frames)
        return None


class Judge:
    """Reads what the recorder has found in each observation, and holds the last good one."""

    def __init__(self) -> None:
        self.last_good: Any = None
        self.is_suspect = False  # The last frames may be the beginning of a fault.
        self._cameras: dict[str, _Camera] = {}
        self._usual_flags: int | None = None

    def of_observation(self, observation: Any, track: Track | None) -> Fault | None:
        """Judges what a reset or a step returned. `track` is None if nothing is recorded."""
        is_known = track is not None and not track.flags & schema.NO_HASH
        flags = track.flags & _NOT_FINITE if track and is_known else _non_finite_flags(observation)
        if self._usual_flags is None:  # Depth images give infinity for the sky, from the first.
            self._usual_flags = flags & schema.HAS_INF
        if flags & ~self._usual_flags:
            return Fault(NON_FINITE, "the observation is not finite")
        images = [one for one in track.images if not _is_rendered(one)] if track else []
        fault = self._of_images(images, track.step if track else 0)
        if fault is None and (not self.is_suspect or self.last_good is None):
            # A large frame is held by reference, unless the env may draw into it again.
            is_safe = images and track and not track.flags & schema.ALIASED and track.step > 1
            self.last_good = observation if is_safe else copy.deepcopy(observation)
        return fault

    def of_render(self, track: Track) -> Fault | None:
        rendered = [one for one in track.images if _is_rendered(one)]
        return self._of_images(rendered, track.step)

    def forget_fault(self) -> None:
        for camera in self._cameras.values():
            camera.kind, camera.frames = "", 0
            camera.freezes.begin_episode()

    def good_observation(self, current: Any = None) -> Any:
        return copy.deepcopy(current if self.last_good is None else self.last_good)

    def _of_images(self, images: list[ImageTrack], step: int) -> Fault | None:
        found, self.is_suspect = None, False
        for image in images:
            camera = self._cameras.get(image.name) or self._cameras.setdefault(
                image.name, _Camera()
            )
            found = camera.fault(image, step) or found
            self.is_suspect |= bool(camera.kind)
        return found


def _is_rendered(image: ImageTrack) -> bool:
    return image.name == "render" or image.name.startswith("render/")


def _non_finite_flags(observation: Any) -> int:
    flags = 0
    for _, part in arrays.leaves(observation):
        array = np.asarray(part) if isinstance(part, float) else arrays.to_array(part)
        flags |= 0 if array is None else arrays.non_finite_flags(array)
    return flags
