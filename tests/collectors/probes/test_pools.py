"""Vector envs with `send` and `recv`, shaped as envpool's and PufferLib's."""

from collections import namedtuple

import dm_env
import numpy as np
import pytest

import stepscope
from support import faults, of_kind, scene
from support.recording import Walk, logged_episodes

State = namedtuple("State", ["env_id", "players", "obs"])


class Pool:
    """Returns `batch` of the envs that were sent to. One that has ended is reset, not stepped."""

    def __init__(self, size, batch):
        self.envs, self.batch = [Walk() for _ in range(size)], batch
        self.random, self.waiting = np.random.default_rng(0), {}
        self.spoil = lambda member, observation: observation

    def async_reset(self):
        self.waiting = dict.fromkeys(range(len(self.envs)))

    def send(self, actions, ids=None):
        for member, action in zip(self.ids if ids is None else ids, actions, strict=True):
            self.waiting[member] = None if self.envs[member].log[-1][2] else action

    def results(self):
        self.ids = self.random.choice(list(self.waiting), self.batch, replace=False)
        if self.batch == len(self.envs):
            self.ids.sort()
        rows = []
        for member in self.ids:
            env, action = self.envs[member], self.waiting.pop(member)
            row = (env.reset()[0], 0.0, False, False) if action is None else env.step(action)[:4]
            rows.append((self.spoil(member, row[0]), *row[1:]))
        return map(np.array, zip(*rows, strict=True))

    def step(self, actions):
        self.send(actions)
        return self.recv()

    def reset(self):
        self.async_reset()
        return self.recv()


class GymPool(Pool):
    all_env_ids = None

    def __len__(self):
        return len(self.envs)

    def recv(self):
        return *self.results(), {"env_id": self.ids}

    def reset(self):
        return super().reset()[::4]


class DmPool(GymPool):
    reset = Pool.reset

    def recv(self):
        observations, rewards, terminated, truncated = self.results()
        has_begun = [self.envs[member].log[-1][0] > 0 for member in self.ids]
        kinds = np.where(terminated | truncated, 2, has_begun)
        return dm_env.TimeStep(kinds, rewards, 1.0 - terminated, State(self.ids, (), observations))


class Puffer(Pool):
    emulated = True

    def __init__(self, size, batch):
        super().__init__(size, batch)
        self.num_agents, self.num_envs, self.agent_ids = size, batch, np.arange(size)

    def recv(self):
        results = tuple(self.results())
        self.w_slice = self.ids
        return *results, [], self.ids, np.ones(self.batch, bool)

    def step(self, actions):
        return super().step(actions)[:5]

    def reset(self):
        return super().reset()[:5:4]


def play(envs, calls, is_split):
    envs.async_reset() if is_split else envs.reset()
    for _ in range(calls):
        actions = envs.random.integers(0, 2, envs.batch)
        if is_split:
            envs.recv()
            envs.send(actions)
        else:
            envs.step(actions)
    stepscope.finish()
    return stepscope.open_run()


@pytest.mark.slow_except("GymPool-3-True", "DmPool-3-False", "Puffer-3-False", "GymPool-6-False")
@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("batch", [3, 6])
@pytest.mark.parametrize("kind", [GymPool, DmPool, Puffer])
def test_each_env_of_a_pool_has_its_own_episodes(kind, batch, is_split):
    pool = kind(6, batch)
    run = play(stepscope.watch(pool, "pool"), 60, is_split)
    for member, env in enumerate(pool.envs):
        played = [episode for episode in logged_episodes(run, f"pool/{member}") if episode[0]]
        assert played == [episode for episode in env.log if episode[0]]
    assert faults(run) == []


def test_a_large_pool_has_each_episode():
    pool = GymPool(300, 100)
    episodes = play(stepscope.watch(pool), 20, True).episodes().query("terminated | truncated")
    ended = [episode[:2] for env in pool.envs for episode in env.log if episode[2]]
    assert sorted(episodes[["length", "reward"]].values.tolist()) == sorted(ended)


def test_a_fault_is_placed_in_its_env_wherever_that_is_in_the_batch():
    pool = GymPool(6, 2)

    def as_frame(member, observation):
        log = pool.envs[member].log
        return scene(int(observation[0] * 1e6)) * (member != 4 or len(log) != 4)

    pool.spoil = as_frame
    run = play(stepscope.watch(pool, "pool"), 150, True)
    (occurrence,) = of_kind(run, "blank_frames")[0].occurrences
    assert (occurrence.stream, occurrence.episode, occurrence.first_step) == ("pool/4", 3, 0)
