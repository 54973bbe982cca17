"""Simulators that step all their envs as one batch, shaped as ManiSkill's and rsl_rl's."""

import numpy as np
import pytest

import stepscope
from support import faults
from support.recording import Walk, logged_episodes


class Simulator:
    """Resets only the envs that it is told to, and says so nowhere."""

    def __init__(self, size):
        self.num_envs, self.envs = size, [Walk() for _ in range(size)]
        self.observations = np.zeros((size, 3), np.float32)

    def reset(self, options=None, env_ids=None):
        chosen = (options or {}).get("env_idx", env_ids)
        for member in range(self.num_envs) if chosen is None else chosen:
            self.observations[member] = self.envs[member].reset()[0]
        return self.observations.copy(), {}

    def step(self, actions):
        rows = [env.step(action)[:4] for env, action in zip(self.envs, actions, strict=True)]
        self.observations, *values = map(np.array, zip(*rows, strict=True))
        return self.observations.copy(), *values, {}


class VecEnv:
    """Has no `reset`, one flag for both ends, and groups of observations."""

    def __init__(self, size):
        self.num_envs, self.simulator = size, Simulator(size)
        self.simulator.reset()

    def step(self, actions):
        _, rewards, terminated, truncated, _ = self.simulator.step(actions)
        dones = terminated | truncated
        observations, _ = self.simulator.reset(env_ids=dones.nonzero()[0])
        return {"policy": observations}, rewards, dones.astype(int), {"time_outs": truncated}


def assert_same_episodes(simulator):
    stepscope.finish()
    run = stepscope.open_run()
    for member in (0, 1, simulator.num_envs - 1):
        played = [episode for episode in logged_episodes(run, f"sim/{member}") if episode[0]]
        assert played == [episode for episode in simulator.envs[member].log if episode[0]]
    assert faults(run) == []


@pytest.mark.parametrize(("size", "by_keyword"), [(4, False), (4, True), (300, False)])
def test_a_reset_by_index_begins_an_episode_in_only_those_envs(size, by_keyword):
    simulator, random = Simulator(size), np.random.default_rng(0)
    envs = stepscope.watch(simulator, "sim")
    envs.reset()
    for _ in range(30):
        _, _, terminated, truncated, _ = envs.step(random.integers(0, 2, size))
        if len(ids := (terminated | truncated).nonzero()[0]):
            envs.reset(env_ids=ids) if by_keyword else envs.reset(options={"env_idx": ids})
    assert_same_episodes(simulator)


def test_an_env_with_no_reset_and_one_end_flag():
    envs, random = stepscope.watch(VecEnv(4), "sim"), np.random.default_rng(0)
    for _ in range(30):
        envs.step(random.integers(0, 2, 4))
    assert not hasattr(envs, "reset")
    assert_same_episodes(envs.simulator)


@pytest.mark.parametrize("size", [4, 300])
def test_an_env_with_several_agents_ends_when_all_of_them_have(size):
    class TwoAgents(VecEnv):
        possible_agents = ("cart", "pole")

        def step(self, actions):
            observations, rewards, dones, extras = super().step(actions["cart"])
            truncated = extras["time_outs"]
            halves = {"cart": rewards / 2, "pole": rewards / 2}
            terminated = {"cart": dones.astype(bool) & ~truncated, "pole": ~truncated}
            return observations, halves, terminated, dict.fromkeys(halves, truncated), {}

    envs, random = stepscope.watch(TwoAgents(size), "sim"), np.random.default_rng(0)
    for _ in range(30):
        envs.step({"cart": random.integers(0, 2, size)})
    assert_same_episodes(envs.simulator)
