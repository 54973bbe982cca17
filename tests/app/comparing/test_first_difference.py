"""The first step at which two runs part ways."""

import math
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

import stepscope
from stepscope_app.comparing.divergence import find_divergence
from stepscope_app.data.run_data import RunData
from support import play
from support.synthetic import SyntheticRun

LENGTH = 10


class Scripted(gym.Env):
    """`changes` replaces parts of what a step returns, by episode and step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, changes=None, is_opaque=False):
        self.changes, self.is_opaque, self.episode = changes or {}, is_opaque, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        usual = {"observation": self._observe(), "reward": 1.0, "terminated": False}
        usual["truncated"] = self.steps >= LENGTH
        return *(usual | self.changes.get((self.episode, self.steps), {})).values(), {}

    def _observe(self):
        return object() if self.is_opaque else self.np_random.random(1)


def recorded(act):
    stepscope.start()
    act()
    stepscope.finish()
    return stepscope.open_run()


def single(changes=None, episodes=3, seed=0, **options):
    return recorded(
        lambda: play(stepscope.watch(Scripted(changes, **options), "env"), episodes, seed)
    )


def vector(size, changes, calls=35, mode="NextStep"):
    def act():
        makers = [lambda n=n: Scripted(changes.get(n)) for n in range(size)]
        env = stepscope.watch(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), "env")
        env.reset(seed=0)
        for _ in range(calls):
            env.step(np.zeros(size, int))
        env.close()

    return recorded(act)


def first(a, b):
    """Returns the first difference, which is the same from either side."""
    runs = RunData(a.path), RunData(b.path)
    there, back = find_divergence(*runs).first, find_divergence(*runs[::-1]).first
    assert there == back
    return there and tuple(there.to_dict().values())


def test_what_differs_is_named_with_its_step():
    usual = single()
    cases = {
        "observation": {(1, 4): {"observation": np.zeros(1), "reward": 2.0}},
        "reward": {(1, 4): {"reward": 2.0}, (1, 5): {"reward": 0.0}},  # The return is the same.
        "terminated": {(1, 4): {"terminated": True}},
        "truncated": {(1, 4): {"truncated": True}},
    }
    for what, changes in cases.items():
        assert first(usual, single(changes)) == ("env", 1, 4, what)
    assert first(usual, single(seed=1)) == ("env", 0, 0, "observation")


def test_a_reset_in_mid_episode_is_a_difference():
    def act():
        env = stepscope.watch(Scripted(), "env")
        env.reset(seed=0)
        env.action_space.seed(0)
        env.step(env.action_space.sample())
        env.reset()

    assert first(single(), recorded(act)) == ("env", 0, 2, "reset")


def test_nan_rewards_equal_each_other_only():
    a, b = (single({(2, 3): {"reward": math.nan}}) for _ in range(2))
    assert a.diff(b).summary == a.diff(a).summary == "The runs are identical over all 30 steps."
    assert first(a, b) is None
    assert first(a, single()) == ("env", 2, 3, "reward")


def test_a_prefix_is_no_difference():
    short, long = single(episodes=2), single(episodes=5)
    assert first(short, long) is None
    assert long.diff(short).summary == (
        "Run b is a prefix of run a: they agree over its 20 steps, and a goes on for 30 more."
    )


def test_unhashed_observations_are_never_called_identical():
    a, b = single(is_opaque=True), single(is_opaque=True, seed=1)
    assert first(a, b) is None
    assert "identical" not in a.diff(b).summary and "no hash" in a.diff(b).summary
    assert first(a, single({(0, 7): {"reward": 0.0}}, is_opaque=True)) == ("env", 0, 7, "reward")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_earliest_env_of_a_vector_env_is_named(mode):
    late, early = {(2, 1): {"reward": 0.0}}, {(1, 6): {"terminated": True}}
    changed = vector(12, {0: late, 10: early, 2: early}, mode=mode)
    assert first(vector(12, {}, mode=mode), changed) == ("env/2", 1, 6, "terminated")


def test_streams_are_paired_by_name_and_training_comes_before_its_evaluation():
    def run(order, changes):
        envs = {name: Scripted(changes.get(name)) for name in order}
        return recorded(lambda: [play(stepscope.watch(envs[name], name), 3) for name in order])

    usual = run(["train", "eval"], {})
    assert "identical over all 60 steps" in usual.diff(run(["eval", "train"], {})).summary
    changes = {"train": {(2, 5): {"reward": 0.0}}, "eval": {(0, 1): {"reward": 0.0}}}
    assert first(usual, run(["train", "eval"], changes)) == ("train", 2, 5, "reward")
    summary = usual.diff(run(["train"], {})).summary
    assert "identical" not in summary and "not compared: eval" in summary


@pytest.mark.slow
def test_workers_named_by_pid_are_paired_in_any_order(programs):
    def run(seeds, changes):
        source = f"""
            import multiprocessing, os, sys
            sys.path.append({str(__file__).rpartition("/")[0]!r})
            import stepscope
            from test_first_difference import Scripted, play

            def work(seed):
                env = Scripted({changes}.get(seed))
                play(stepscope.watch(env, f"worker-{{os.getpid()}}"), 3, seed)

            stepscope.start()
            for seed in {seeds}:
                worker = multiprocessing.get_context("fork").Process(target=work, args=[seed])
                worker.start()
                worker.join()
        """
        assert programs.run(source).returncode == 0
        return stepscope.open_run()

    changes = {1: {(2, 2): {"reward": 0.0}}, 3: {(1, 2): {"reward": 0.0}}}
    found = run([1, 2, 3], {}).diff(run([3, 1, 2], changes)).first_difference
    assert (found.episode, found.step, found.what) == (1, 2, "reward")


@pytest.mark.slow
def test_a_large_vector_env_is_compared_by_its_rewards_and_ends():
    usual = vector(300, {})
    summary = usual.diff(vector(300, {}, calls=25)).summary
    assert "No difference was found" in summary and "no hashes" in summary
    ended = vector(300, {7: {(2, 1): {"terminated": True}}, 280: {(1, 3): {"terminated": True}}})
    assert first(usual, ended) == ("env/280", 1, 3, "terminated")
    # The batch counts calls, of which one was the reset after the first episode.
    assert first(usual, vector(300, {5: {(1, 3): {"reward": 0.0}}})) == ("env", 0, 14, "reward")


@pytest.mark.slow
def test_long_runs_are_compared_a_segment_at_a_time(store):
    a, b = (RunData(SyntheticRun(store, "long").add(2_000_000).finish().path) for _ in range(2))
    assert a.episodes()["length"].sum() == b.episodes()["length"].sum() == a.step_count()
    tracemalloc.start()
    try:
        summary = find_divergence(a, b).summary
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary == f"The runs are identical over all {a.step_count():,} steps."
    assert peak < 16 * a.step_count() * 2  # less than the hashes and rewards alone

    b.chunks.of("calls")[2].segment.path.unlink()
    damaged = find_divergence(a, RunData(b.record.path))
    assert damaged.first is None and "A recording lacks steps" in damaged.summary
