"""`on_anomaly`: judges each step as it is recorded, by the rules that the detectors use."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, Union

from stepscope import rules
from stepscope.errors import StepscopeError, warn, warn_once
from stepscope.probes.observations.images import ImageTrack
from stepscope.probes.observations.track import Track
from stepscope.store import schema

ACTIONS = ("warn", "raise", "truncate")
# A fault that comes back in every episode must not flood the console. After these, only the
# 8th, the 16th and so on are shown.
MAX_UNTHROTTLED_WARNINGS = 5
# After so many episodes in a row that were faulty from their reset, "truncate" gives up.
MAX_FUTILE_RESETS = 3
# Until so many episodes have passed, a game may not have shown that it pauses, as at a lost life.
EARLY_EPISODES, MAX_FIRST_PAUSE_STEPS = 2, 40

_DESCRIPTIONS = {
    "blank_frames": "is blank",
    "corrupt_frames": "is damaged",
    "frozen_frames": "is frozen",
    "shape_change": "has changed its shape",
    "non_finite": "is not finite",
}


class Anomaly(NamedTuple):
    """The onset of a fault. `kind` is that of the finding which the recorded run will show."""

    kind: str
    stream: str
    key: str
    episode: int
    step: int
    env_index: int | None  # in a vector env

    def __str__(self) -> str:
        return (
            f"{self.key} {_DESCRIPTIONS[self.kind]} in {self.stream}, episode {self.episode},"
            f" step {self.step}"
        )


class AnomalyError(StepscopeError):
    """Raised by `on_anomaly="raise"`, after the step was recorded."""

    def __init__(self, anomaly: Anomaly) -> None:
        super().__init__(anomaly)
        self.anomaly = anomaly


Reaction = Union[str, Callable[[Anomaly], object]]
Fault = tuple[str, str]  # its kind and its key


class FreezeTracker:
    """Compares how long an image has held still in this episode with how long it usually does."""

    def __init__(self, is_patient: bool = False) -> None:
        """`is_patient` spares a stuck agent where frames do repeat, and a game's first pause."""
        self._is_patient = is_patient
        self._longest = self._changed = self._episodes = 0
        self.begin_episode()

    def begin_episode(self) -> None:
        self._repeats = self._excused = 0
        self._has_moved = self._was_frozen = False

    def is_frozen(self, image: ImageTrack, step: int) -> bool:
        if step == 0:
            self._episodes += 1
            self.begin_episode()
        elif image.repeats and not image.flags & (schema.BLANK | schema.HAS_NAN):
            self._repeats += 1
            limit = rules.frozen_limit(self._longest, self._changed)
            may_be_stuck = self._is_patient and limit >= rules.MIN_FROZEN_STEPS_WITH_REPEATS
            if self._is_patient and self._episodes <= EARLY_EPISODES:
                limit = max(limit, MAX_FIRST_PAUSE_STEPS)
            self._excused += may_be_stuck and bool(image.flags & schema.SAME_ACTION)
            self._was_frozen |= self._repeats - self._excused >= limit
        else:
            # Loading holds the first frames of an episode, which says little about the later ones.
            is_loading = not self._has_moved and self._repeats < rules.MIN_FROZEN_STEPS
            if not (self._was_frozen or is_loading):
                self._longest = max(self._longest, self._repeats)
            self._repeats, self._excused, self._has_moved, self._was_frozen = 0, 0, True, False
            self._changed += 1
        return self._was_frozen


def fault_of_frame(image: ImageTrack) -> str:
    """Returns the kind of finding that the last frame leads to if it lasts, or ""."""
    if image.flags & schema.BLANK and not image.may_be_wall:
        return "blank_frames"
    return "corrupt_frames" if image.flags & schema.DAMAGE not in (0, schema.LOST_SCENE) else ""


class AnomalyGuard:
    """Finds the onsets of faults in the streams of one env, and reacts as `on_anomaly` says."""

    def __init__(self, reaction: Reaction) -> None:
        self._reaction = reaction
        self._onsets: list[Anomaly] = []
        self._ongoing: dict[tuple[int, bool], set[Fault]] = {}
        self._freezes: dict[tuple[int, str], FreezeTracker] = defaultdict(FreezeTracker)
        # By member and image: the kind of its frames' fault, its first step, and their number.
        self._lasting: dict[tuple[int, str], tuple[str, int, int]] = {}
        self._infinity_is_usual: dict[tuple[int, str], bool] = {}
        self._warnings = self._futile_resets = 0
        self.must_truncate = False

    def check(self, track: Track, reward: float = 0.0, is_render: bool = False) -> None:
        """Notes the faults of the observation that the track has just seen."""
        faults = {*self._faults_of_values(track, reward, is_render), *self._faults_of_images(track)}
        if track.step == 0 and not is_render:
            self.must_truncate = False
            self._ongoing.pop((track.member, False), None)
            self._ongoing.pop((track.member, True), None)
        known = self._ongoing.get((track.member, is_render), ())
        self._ongoing[track.member, is_render] = faults
        for kind, key in sorted(faults.difference(known)):
            own_kind, since, _ = self._lasting.get((track.member, key), ("", 0, 0))
            self._onsets.append(
                _anomaly(track, kind, key, since if kind == own_kind else track.step)
            )
        if self._reaction == "truncate" and not self.must_truncate:
            self._decide_truncation(track, faults)

    def _decide_truncation(self, track: Track, faults: set[Fault]) -> None:
        """Truncates at a fault, unless resets have not helped and it has not gone since."""
        if not faults:
            self._futile_resets *= track.step <= rules.MAX_BRIEF_FRAMES + 1 or any(
                image.repeats or image.flags for image in track.images
            )
        elif self._futile_resets < MAX_FUTILE_RESETS:
            stills = (
                image.repeats for image in track.images if ("frozen_frames", image.name) in faults
            )
            is_from_reset = track.step - max(stills, default=0) <= 1
            self._futile_resets = (self._futile_resets + 1) * is_from_reset
            self.must_truncate = True
        else:
            kind, key = min(faults)
            warn_once(
                "truncate",
                f"{key} {_DESCRIPTIONS[kind]} in {track.source.options.name}, and resets do not"
                " help,"
                " so episodes are no longer truncated for it. `stepscope.supervise` makes a new"
                " env.",
            )

    def _faults_of_values(self, track: Track, reward: float, is_render: bool) -> Iterator[Fault]:
        whole = "render" if is_render else "observation"
        if track.flags & schema.RESHAPED:
            yield "shape_change", track.faulty_keys.get("reshaped", whole)
        # Depth images give infinity for the sky, from their first frame on.
        has_infinity = bool(track.flags & schema.HAS_INF)
        is_usual = self._infinity_is_usual.setdefault((track.member, whole), has_infinity)
        if track.flags & schema.HAS_NAN or (has_infinity and not is_usual):
            yield "non_finite", track.faulty_keys.get("non_finite", whole)
        if not math.isfinite(reward) and not track.flags & schema.NO_REWARD:
            yield "non_finite", "reward"

    def _faults_of_images(self, track: Track) -> Iterator[Fault]:
        for image in track.images:
            if image.seen_at == track.start:
                if self._freezes[track.member, image.name].is_frozen(image, track.step):
                    yield "frozen_frames", image.name
                if kind := self._lasting_fault(track, image):
                    yield kind, image.name

    def _lasting_fault(self, track: Track, image: ImageTrack) -> str:
        """Returns the kind of the image's fault once that has outlasted a game's own, else ""."""
        kind = fault_of_frame(image)
        before, since, frames = self._lasting.get((track.member, image.name), ("", 0, 0))
        if kind != before:
            since, frames = track.step, 0
        self._lasting[track.member, image.name] = kind, min(since, track.step), frames + 1
        return kind if frames >= rules.MAX_BRIEF_FRAMES else ""

    def react(self) -> None:
        """Reacts to new onsets, once the step is on disk. The user's callback may raise."""
        onsets, self._onsets = self._onsets, []
        for anomaly in onsets:
            if callable(self._reaction):
                self._reaction(anomaly)
            elif self._reaction == "raise":
                raise AnomalyError(anomaly)
            elif self._reaction == "warn":
                self._warnings += 1
                count = self._warnings
                if count <= MAX_UNTHROTTLED_WARNINGS or count & (count - 1) == 0:
                    warn(f"{anomaly} (anomaly {count}).")


def _anomaly(track: Track, kind: str, key: str, step: int) -> Anomaly:
    source = track.source
    index = None if source.members is None else track.member
    name = source.options.name if index is None else f"{source.options.name}/{index}"
    return Anomaly(kind, name, key, max(track.episode, 0), step, index)
