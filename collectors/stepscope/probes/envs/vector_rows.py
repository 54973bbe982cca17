"""Writes a vector env's calls: a row for each env, or for a large one, a row for the batch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.probes.envs import accelerator, env_kinds, scores
from stepscope.probes.envs.anomalies import AnomalyGuard
from stepscope.probes.envs.env_kinds import UNKNOWN
from stepscope.probes.observations import arrays
from stepscope.probes.observations.arrays import hash_of
from stepscope.probes.observations.bounds import Bounds
from stepscope.probes.observations.device import Sample
from stepscope.probes.observations.image_layout import ImageLayout
from stepscope.probes.observations.source import Source
from stepscope.probes.observations.track import Track
from stepscope.store import schema
from stepscope.store.schema import Array

# The first calls check each env by itself, to learn what the observations are like.
SLOW_FIRST_CALLS = 4
# A large vector env is compared with its bounds this often, and this many of its envs are named.
CALLS_PER_BOUNDS_CHECK, MAX_FAR_MEMBERS = 128, 8


@dataclass
class Outcome:
    """What a `step` gave, with one value for each env."""

    rewards: Array | None
    terminated: Array
    truncated: Array
    info: Any
    skipped: Array | None = None  # these envs were reset instead of stepped, or not in the call
    replaced: Array | None = None  # these were stepped and then reset, and show the new episode


class VectorRows:
    """Counts the episodes and steps of each env. Its subclasses write the rows."""

    def __init__(self, source: Source, size: int, guard: AnomalyGuard | None) -> None:
        self.source = source
        self.places: Array | None = None  # each env's row in the batch, unless that is its index
        self.ends_at_reset = False  # An env may be stepped on after its end.
        self._size = size
        self._guard = guard
        self.state = accelerator.VectorState(source, size)
        self._episodes, self._steps = self.state.episodes, self.state.steps
        self._everyone = np.arange(size)
        self._tracks: dict[int, Track] = {}
        self._slow_calls_left = SLOW_FIRST_CALLS
        self._has_images = False
        self._has_unstarted = True
        self._plain_shape: tuple[int, ...] | None = None

    def record(
        self, start: int, end: int, batch: Any, outcome: Outcome | None, resets: Array | None
    ) -> None:
        """Writes one call: its step, if it has an `outcome`, then the envs marked in `resets`."""
        raise NotImplementedError

    def record_late_resets(self, start: int, end: int, batch: Any, resets: Array) -> None:
        """Writes resets that were within the last call."""
        raise NotImplementedError

    def allow_native(self, batch: Any) -> None:
        """Lets the C take the steps with a batch like this, if they need no more than it does."""
        is_plain = self._has_plain_layout(batch) and not self._has_unstarted
        is_possible = is_plain and self.places is None and self.source.calls.mapped
        bounds = self._bounds_of(batch)
        is_possible = is_possible and len(batch) == self._size
        self.state.accept(batch if is_possible else None, bounds.limits if bounds else None)

    def observe_final(self, member: int, start: int, info: Any) -> tuple[int, int]:
        """Returns the hash and flags of an episode's last observation, which is in `info`."""
        track, final = self.track(member), env_kinds.final_observation(info, member)
        # Wrappers that reshape the batch often leave the final observation as it was.
        digest = track.observe(final if track.observation.fits(final) else UNKNOWN, start)
        return digest, track.flags

    def track(self, member: int) -> Track:
        """Returns one env's track, at its current episode and step."""
        track = self._tracks.get(member)
        if track is None:
            track = self._tracks[member] = Track(self.source, member)
        track.episode, track.step = self._episodes.item(member), self._steps.item(member)
        return track

    def record_scores(self, info: Any, at: int, members: list[int]) -> None:
        """Writes the scores of the episodes that end with a step, before that step is recorded."""
        scores.record_member_scores(self.source, info, at, self._episodes, members)

    def _advance(self, outcome: Outcome) -> None:
        stepped = True if outcome.skipped is None else ~outcome.skipped
        if self._has_unstarted:  # watched after its first reset, or never reset
            self._episodes[(self._episodes < 0) & stepped] = 0
            self._has_unstarted = bool(self._episodes.min() < 0)
        self._steps += stepped

    def _restart(self, members: Array, at: int) -> None:
        self._episodes[members] += 1
        self._steps[members] = 0
        self.source.recorder.after_reset(at)

    def _observe(
        self, member: int, start: int, batch: Any, outcome: Outcome | None
    ) -> tuple[int, int]:
        """Returns the hash and flags of an env's observation. With no outcome, it is a reset's."""
        track = self.track(member)
        if outcome and outcome.replaced is not None and outcome.replaced[member]:
            digest, _ = self.observe_final(member, start, outcome.info)
        elif type(batch) is Sample:
            digest, track.flags, track.start = 0, 0, start
            if batch.frames and member < self.source.frame_members:
                track.observe(batch.frames, start, member)
            track.flags |= schema.NO_HASH | (0 if batch.flags is None else batch.flags.item(member))
        else:
            place = member if self.places is None else self.places.item(member)
            digest = track.observe(batch, start, place)
        if self._guard is not None:
            rewards = None if outcome is None else outcome.rewards
            self._guard.check(track, 0.0 if rewards is None else rewards.item(member))
        return digest, track.flags

    def _bounds_of(self, batch: Any) -> Bounds | None:
        bounds = self.source.bounds.get("")
        is_plain = bounds and self._has_plain_layout(batch) and batch.shape[1:] == bounds.shape
        return bounds if is_plain else None

    def _has_plain_layout(self, batch: Any) -> bool:
        """Whether the batch is one array of numbers, with no image and no surprise."""
        is_known = not self._slow_calls_left and self._guard is None
        return is_known and type(batch) is np.ndarray and batch.shape == self._plain_shape

    def _learn_batch(self, batch: Any) -> None:
        if self._slow_calls_left:
            self._slow_calls_left -= 1
            self._plain_shape = None
            is_matrix = type(batch) is np.ndarray and batch.dtype.kind in "fiub" and batch.ndim > 0
            self._has_images = any(track.images for track in self._tracks.values())
            if is_matrix and self.places is not None:  # The envs with frames may be yet to come.
                self._has_images |= ImageLayout.of(batch[0]) is not None
            is_whole = is_matrix and (len(batch) == self._size or self.places is not None)
            if is_whole and not self._has_images:
                self._plain_shape = batch.shape


class MemberRows(VectorRows):
    """Writes a row for each env at each call."""

    def record(
        self, start: int, end: int, batch: Any, outcome: Outcome | None, resets: Array | None
    ) -> None:
        hashes = None
        bounds = self._bounds_of(batch)
        is_far = bounds is not None and bounds.is_far(batch)
        if self._has_plain_layout(batch) and not (is_far or arrays.non_finite_flags(batch)):
            each = np.ascontiguousarray(batch if batch.ndim > 1 else batch[:, None])
            hashes = np.fromiter(map(hash_of, each), np.uint64, len(batch))
            hashes = hashes if self.places is None else hashes[self.places]
        if outcome is not None:
            self._advance(outcome)
            members = self._everyone if outcome.skipped is None else (~outcome.skipped).nonzero()[0]
            rows = self._rows(members, start, end, batch, hashes, outcome)
            chosen = slice(None) if outcome.skipped is None else members
            if outcome.rewards is None:
                rows["flags"] |= schema.NO_REWARD
            else:
                rows["reward"] = outcome.rewards[chosen]
            rows["terminated"] = outcome.terminated[chosen]
            rows["truncated"] = outcome.truncated[chosen]
            rows["kind"] = schema.STEP
            self.source.calls.commit(len(rows))
        if resets is not None:
            shares_call = outcome is not None and outcome.replaced is not None
            self._write_resets(start, end, batch, hashes, resets, shares_call)
        if resets is not None or outcome is None:
            self.source.cancel()
        self._learn_batch(batch)

    def record_late_resets(self, start: int, end: int, batch: Any, resets: Array) -> None:
        self._write_resets(start, end, batch, None, resets, True)

    def _write_resets(
        self, start: int, end: int, batch: Any, hashes: Array | None, mask: Array, in_step: bool
    ) -> None:
        members = mask.nonzero()[0]
        self._restart(members, end)
        rows = self._rows(members, start, end, batch, hashes, None)
        # A reset within a step's call has no duration of its own.
        rows["flags"] |= schema.NO_REWARD | (schema.NO_DURATION if in_step else 0)
        rows["kind"] = schema.RESET
        self.source.calls.commit(len(rows))

    def _rows(
        self,
        members: Array,
        start: int,
        end: int,
        batch: Any,
        hashes: Array | None,
        outcome: Outcome | None,
    ) -> Array:
        rows = self.source.calls.next_rows(len(members))
        chosen = slice(None) if members is self._everyone else members
        if type(batch) is Sample and self._guard is None:
            rows["flags"] = self._sample_flags(members, start, batch, outcome)
        elif hashes is None:
            observed = [self._observe(member, start, batch, outcome) for member in members.tolist()]
            rows["hash"] = np.array([digest for digest, _ in observed], np.uint64)
            rows["flags"] = [flags for _, flags in observed]
        else:
            rows["hash"] = hashes[chosen]
            if outcome is not None and outcome.replaced is not None:
                for member in outcome.replaced.nonzero()[0].tolist():
                    final = self._observe(member, start, batch, outcome)
                    row = member if members is self._everyone else members.searchsorted(member)
                    rows["hash"][row], rows["flags"][row] = final
        rows["start"] = start
        rows["end"] = end
        rows["member"] = members
        rows["episode"] = self._episodes[chosen]
        rows["step"] = self._steps[chosen]
        return rows

    def _sample_flags(
        self, members: Array, start: int, sample: Sample, outcome: Outcome | None
    ) -> Array:
        """Returns the members' flags, with a loop over only those whose frames were taken."""
        flags = np.full(self._size, schema.NO_HASH, np.uint8)
        if sample.flags is not None:
            replaced = None if outcome is None else outcome.replaced
            flags |= sample.flags if replaced is None else sample.flags * ~replaced
        if sample.frames:
            for member in members[members < self.source.frame_members].tolist():
                flags[member] = self._observe(member, start, sample, outcome)[1]
        return flags[members]


class BatchRows(VectorRows):
    """Writes a row for each call and each episode, with no Python loop over all the envs."""

    def __init__(self, source: Source, size: int, guard: AnomalyGuard | None) -> None:
        super().__init__(source, size, guard)
        self.state.episode_writer = source.episodes
        self._returns, self._starts = self.state.returns, self.state.starts
        self._is_running = self.state.is_running
        self._flags = 0
        self._last_flags = np.zeros((2, size), bool)  # terminated and truncated, if `ends_at_reset`
        source.on_close.append(lambda: self._end_episodes(self._is_running.nonzero()[0], None))

    def record(
        self, start: int, end: int, batch: Any, outcome: Outcome | None, resets: Array | None
    ) -> None:
        flags = schema.BATCH | schema.NO_HASH
        reward, transitions = math.nan, 0
        starting = None if resets is None else resets.nonzero()[0]
        if outcome is None:
            self.state.resets, self.state.batches = self.state.resets + 1, 0
            if starting is not None:
                self._end_episodes(starting[self._is_running[starting]], None)
        else:
            flags |= self._step(start, end, batch, outcome)
            skipped = 0 if outcome.skipped is None else int(np.count_nonzero(outcome.skipped))
            transitions = self._size - skipped
            if outcome.rewards is not None:
                reward = float(outcome.rewards.sum())
        if starting is not None:
            self._begin_episodes(starting, start, end)
            flags |= self._check_frames(start, batch, None, resets, True)
        if not self.state.batches % CALLS_PER_BOUNDS_CHECK and self.places is None:
            self._check_bounds(batch)
        flags |= _batch_flags(batch)
        flags |= schema.NO_REWARD if outcome is None or outcome.rewards is None else 0
        self.source.calls.append(
            start, end, reward, 0, self.state.resets, self.state.batches, transitions, flags,
            False, False, schema.RESET if outcome is None else schema.STEP,
        )  # fmt: skip
        self.state.last_end = end
        self._learn_batch(batch)

    def record_late_resets(self, start: int, end: int, batch: Any, resets: Array) -> None:
        self._begin_episodes(resets.nonzero()[0], start, end)
        self._check_frames(start, batch, None, resets, True)

    def allow_native(self, batch: Any) -> None:
        super().allow_native(None if self.ends_at_reset or self._flags else batch)

    def _check_bounds(self, batch: Any) -> None:
        if (bounds := self._bounds_of(batch)) is not None:
            far = np.flatnonzero(bounds.far(batch).reshape(len(batch), -1).any(axis=1))
            for member in far[:MAX_FAR_MEMBERS].tolist():
                place = self._episodes.item(member), self._steps.item(member)
                self.source.note_far(member, *place, "", batch[member])

    def _begin_episodes(self, members: Array, start: int, end: int) -> None:
        self._restart(members, end)
        self._returns[members], self._starts[members] = 0.0, start
        self._is_running[members] = True
        if self.ends_at_reset:
            self._last_flags[:, members] = False

    def _step(self, start: int, end: int, batch: Any, outcome: Outcome) -> int:
        """Moves every episode on, and returns the flags of the observations."""
        if self.state.resets < 0:  # watched after its first reset
            self.state.resets, self._starts[:], self._is_running[:] = 0, start, True
        self.state.batches += 1
        self.state.last_end = end
        self._advance(outcome)
        if outcome.rewards is not None:
            self._returns += outcome.rewards
        self._flags = schema.NO_REWARD if outcome.rewards is None else 0
        flags = self._check_frames(start, batch, outcome, outcome.skipped, False)
        if self.ends_at_reset:
            self._last_flags[:] = outcome.terminated, outcome.truncated
        else:
            self._end_episodes((outcome.terminated | outcome.truncated).nonzero()[0], outcome)
        return flags

    def _check_frames(
        self, start: int, batch: Any, outcome: Outcome | None, mask: Array | None, wanted: bool
    ) -> int:
        """Returns the flags of the first `frame_envs` envs whose place in `mask` is `wanted`."""
        flags = 0
        if self._slow_calls_left or self._has_images or self._guard is not None:
            for member in range(max(1, self.source.frame_members)):
                if mask is None or mask[member] == wanted:
                    flags |= self._observe(member, start, batch, outcome)[1]
        return flags

    def _end_episodes(self, members: Array, outcome: Outcome | None) -> None:
        if not len(members):
            return
        rows = self.source.episodes.next_rows(len(members))
        rows["start"] = starts = self._starts[members]
        rows["end"] = self.state.last_end if outcome else np.maximum(starts, self.state.last_end)
        rows["reward"] = self._returns[members]
        rows["episode"] = self._episodes[members]
        rows["length"] = self._steps[members]
        rows["member"] = members
        if self._flags:
            rows["flags"] = self._flags
        if outcome is not None:
            rows["terminated"] = outcome.terminated[members]
            rows["truncated"] = outcome.truncated[members]
        elif self.ends_at_reset:
            rows["terminated"], rows["truncated"] = self._last_flags[:, members]
        rows["kind"] = schema.ROW
        self.source.episodes.commit(len(members))
        self._is_running[members] = False


def _batch_flags(batch: Any) -> int:
    if type(batch) is Sample:
        return 0 if batch.flags is None else int(np.bitwise_or.reduce(batch.flags))
    if isinstance(batch, np.ndarray):
        # Images are checked in the first few envs only.
        return 0 if batch.ndim > 3 else arrays.non_finite_flags(batch)
    flags = 0
    for _, part in arrays.leaves(batch):
        flags |= _batch_flags(part) if isinstance(part, np.ndarray) else 0
    return flags
