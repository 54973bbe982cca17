"""Records a multi-agent env with PettingZoo's parallel API, as a stream for each agent."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from stepscope.probes.envs import env_kinds
from stepscope.probes.envs.probe import Probe
from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Options, Source
from stepscope.probes.observations.track import Track
from stepscope.probes.process.recorder import Recorder
from stepscope.store import schema


class AgentsProbe(Probe):
    """Numbers each agent's episodes as the env's are, also where the agent sat one out."""

    def __init__(self, env: Any, options: Options, agents: list[Any]) -> None:
        super().__init__(env, options)
        self._agents = agents
        self.rows_per_call = len(agents)

    def open(self, recorder: Recorder) -> Source:
        names = [str(agent) for agent in self._agents]
        source = Source(recorder, self.options, len(names), watched=self.watched_at, agents=names)
        self._episode = -1
        self._tracks = {agent: Track(source, member) for member, agent in enumerate(self._agents)}
        return source

    def main_track(self) -> Track:
        return self._tracks[self._agents[0]]

    def record_reset(self, result: Any, start: int, end: int) -> None:
        observations = result[0] if isinstance(result, tuple) else result
        self._episode += 1
        for agent, track in self._present(observations):
            track.episode, track.step = self._episode, 0
            self._write(track, schema.RESET, (start, end), observations[agent])
        source = self.main_track().source
        source.cancel()  # In case no agent took the row that showed the call in flight.
        source.recorder.after_reset(end)

    def record_step(self, result: Any, start: int, end: int) -> None:
        observations, *outcomes = env_kinds.unpack_step(result)
        self._episode = max(self._episode, 0)
        for agent, track in self._present(observations):
            if track.episode != self._episode:  # It has joined mid-episode.
                track.episode, track.step = self._episode, 0
            track.step += 1
            own = [self._number_of(agent, outcome) for outcome in outcomes]
            self._write(track, schema.STEP, (start, end), observations[agent], *own)
        self.main_track().source.cancel()

    def _present(self, observations: Any) -> list[tuple[Any, Track]]:
        is_keyed = isinstance(observations, Mapping)
        return [entry for entry in self._tracks.items() if is_keyed and entry[0] in observations]

    def _number_of(self, agent: Any, outcome: Any) -> float | None:
        if isinstance(outcome, Mapping):
            # "__all__" is how RLlib's envs end the episode of every agent.
            outcome = True if outcome.get("__all__") else outcome.get(agent)
        return arrays.to_number(outcome, self.options.copy_gpu)

    def _write(
        self,
        track: Track,
        kind: int,
        span: tuple[int, int],
        observation: Any,
        reward: float | None = None,
        terminated: float | None = None,
        truncated: float | None = None,
    ) -> None:
        digest = track.observe(observation, span[0])
        if reward is None:
            reward, track.flags = math.nan, track.flags | schema.NO_REWARD
        if self.guard is not None:
            self.guard.check(track, reward)
        track.source.calls.append(
            *span, reward, digest, track.episode, track.step, track.member, track.flags,
            terminated, truncated, kind,
        )  # fmt: skip
