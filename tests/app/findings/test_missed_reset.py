"""A loop that forgets to reset, and loops that need no reset."""

import gymnasium as gym
import pytest

import stepscope
from support import places
from support.diagnosing import findings, only_alarm


def loop(env, steps, is_done):
    with stepscope.start():
        env = stepscope.watch(env)
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(steps):
            if is_done(*env.step(env.action_space.sample())[2:4]):
                env.reset()


def test_a_time_limit_that_is_ignored():
    loop(gym.make("Pendulum-v1"), 1000, lambda terminated, _: terminated)
    finding = only_alarm("missed_reset")
    assert places(finding) == [(0, 201, 1000)] and "800 steps, 80% of its" in finding.summary


def test_an_end_that_is_ignored():
    loop(gym.make("FrozenLake-v1"), 1000, lambda _, truncated: truncated)
    assert only_alarm("missed_reset").evidence["steps"] > 700


@pytest.mark.filterwarnings("ignore:.*even though this environment has already")
def test_it_is_not_also_called_an_endless_episode():
    ends = iter([True] * 20)
    loop(gym.make("CartPole-v1"), 2000, lambda terminated, _: terminated and next(ends, False))
    assert findings("missed_reset") and not findings("endless_episode")


def test_an_env_that_resets_itself_needs_no_reset():
    loop(gym.wrappers.Autoreset(gym.make("Blackjack-v1")), 1000, lambda *_: False)
    assert not findings("missed_reset")


@pytest.mark.parametrize("lengths", [[1], [1, 3, 1, 1, 2]], ids=["bandit", "short games"])
def test_nor_do_episodes_of_one_step(lengths):
    with stepscope.start():
        stream = stepscope.stream("train")
        for length in lengths * 100:
            for step in range(1, length + 1):
                stream.step(reward=1, terminated=step == length)
    assert not findings("missed_reset")
