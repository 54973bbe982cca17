"""The accelerator takes a vector env's ordinary steps, and writes what Python writes."""

import gc
import sys
import weakref
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import stepscope
from stepscope.probes.envs import accelerator, scores, transitions
from stepscope.store import schema
from stepscope.store.writer import SegmentWriter


@pytest.fixture(autouse=True)
def _accelerated(compiler):
    assert accelerator.load() is not None, "install stepscope anew, to build its accelerator"


class Batch:
    """Ends episodes at random. `odd` changes the result of some calls."""

    def __init__(self, size, mode="NextStep", dtype=np.float32, shape=(3,), odd=None):
        self.num_envs, self.autoreset_mode, self.is_vector_env = size, mode, True
        self.dtype, self.shape, self.odd = dtype, (size, *shape), odd or {}
        self.random, self.calls = np.random.default_rng(0), 0

    def observe(self):
        return (100 * self.random.random(self.shape)).astype(self.dtype)

    def reset(self, seed=None, options=None):
        return self.observe(), {}

    def step(self, actions):
        self.calls += 1
        rewards = self.random.normal(size=self.num_envs).astype(np.result_type(self.dtype, "f4"))
        terminated, truncated = self.random.random((2, self.num_envs)) < 0.05
        info = {"final_obs": self.observe()} if self.autoreset_mode == "SameStep" else {}
        result = [self.observe(), rewards, terminated, truncated, info]
        if self.calls % 20 in self.odd:
            place, change = self.odd[self.calls % 20]
            result[place] = change(result[place])
        return tuple(result)


class VecEnv(Batch):
    """As Stable-Baselines3's, with its Monitor."""

    def step(self, actions):
        batch, rewards, terminated, truncated, _ = super().step(actions)
        infos = [
            {"TimeLimit.truncated": cut, "terminal_observation": last, "episode": {"r": r, "l": 7}}
            for cut, last, r in zip(truncated, self.observe(), rewards, strict=True)
        ]
        return batch, rewards, terminated | truncated, infos


def with_last(value):
    def change(batch):
        batch.flat[-1] = value
        return batch

    return change


ODD = {
    6: (0, with_last(np.nan)),
    7: (0, with_last(-np.inf)),
    8: (0, with_last(3e38)),
    9: (0, lambda batch: batch[:, :2]),
    11: (0, lambda batch: batch[::-1]),
    12: (0, np.asfortranarray),
    13: (0, lambda batch: batch.astype(np.float16)),
    15: (1, with_last(np.nan)),
    16: (1, lambda rewards: rewards[::-1]),
    17: (1, lambda rewards: None),
    19: (2, lambda flags: flags.astype(int)),
}


def cartpoles(size, **options):
    return RecordEpisodeStatistics(gym.make_vec("CartPole-v1", size, **options))


ENVS = {
    "sync": lambda: cartpoles(4, vectorization_mode="sync"),
    "same step": lambda: gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": "SameStep"}),
    "native": lambda: cartpoles(200),
    "large native": lambda: cartpoles(1000),
    "one number each": lambda: Batch(5, dtype=np.int64, shape=()),
    "odd": lambda: Batch(71, odd=ODD),
    "odd doubles": lambda: Batch(3, "SameStep", np.float64, odd=ODD),
    "large and odd": lambda: Batch(333, odd=ODD),
    "large, same step": lambda: Batch(5000, "SameStep", np.float64),
    "no autoreset": lambda: Batch(4, "Disabled"),
    "large, no autoreset": lambda: Batch(300, "Disabled"),
    "unknown mode": lambda: Batch(2, None),
    "VecEnv": lambda: VecEnv(4),
    "large VecEnv": lambda: VecEnv(300),
}


def play(envs, steps):
    random = np.random.default_rng(0)
    for step in range(steps):
        if step in (0, steps // 2):
            envs.reset(seed=0)
        envs.step(random.integers(2, size=envs.num_envs))


def rows_of(env, monkeypatch):
    """Returns the columns of each table that is written, with each time replaced by its rank."""
    envs, segments, close = stepscope.watch(env), defaultdict(list), SegmentWriter.close

    def keep_rows(writer):  # before the monitor may seal them
        if writer._file is not None and writer.source == envs._stepscope_probe.source.id:
            segments[writer._table].append(writer._file.rows.copy())
        close(writer)

    with monkeypatch.context() as patch:
        patch.setattr(SegmentWriter, "close", keep_rows)
        play(envs, 100)
        envs._stepscope_probe.source.close()
    columns = {}
    for table, parts in segments.items():
        rows = np.concatenate(parts)
        rows = rows[np.isin(rows["kind"], (schema.ROW, schema.STEP))]
        for name in set(rows.dtype.names) - {"unused"}:
            values = rows[name]
            is_time = name in ("start", "end")
            columns[table, name] = np.unique(values, return_inverse=True)[1] if is_time else values
    return columns


@pytest.mark.parametrize("name", ENVS)
def test_c_and_python_give_the_same_rows(name, monkeypatch):
    fast = rows_of(ENVS[name](), monkeypatch)
    monkeypatch.setattr(accelerator, "load", lambda: None)
    monkeypatch.setattr(scores, "MAX_SEPARATE_SCORES", 10**6)
    slow = rows_of(ENVS[name](), monkeypatch)
    assert np.count_nonzero(fast["calls", "kind"] == schema.STEP) >= 100
    np.testing.assert_equal(fast, slow)


@pytest.mark.parametrize("name", ["sync", "same step", "native", "large native", "large VecEnv"])
def test_ordinary_steps_and_ends_are_not_left_to_python(name, monkeypatch):
    left, step = [], transitions.Transitions.step
    monkeypatch.setattr(
        transitions.Transitions, "step", lambda *args: (left.append(1), step(*args))[1]
    )
    play(stepscope.watch(ENVS[name]()), 60)
    assert 0 < len(left) < 6


def test_a_step_takes_the_envs_own_arguments_and_passes_on_what_it_raises():
    def fail(batch):
        raise ValueError("bad action")

    envs = stepscope.watch(Batch(3, odd={19: (0, fail)}))
    play(envs, 17)
    envs.step(actions=None)
    with pytest.raises(ValueError, match="bad action"):
        envs.step(None)
    with pytest.raises(TypeError, match="actions"):
        envs.step()
    envs.step(None)
    run = stepscope.open_run()
    assert "bad action" in str(run.events().to_dict())
    assert run.steps().groupby("stream").time.nunique().tolist() == [2 + 19] * 3


def test_envs_that_are_watched_inside_are_not_counted_again():
    inner = gym.vector.SyncVectorEnv([lambda: stepscope.watch(gym.make("CartPole-v1"))] * 2)
    envs = stepscope.watch(RecordEpisodeStatistics(stepscope.watch(inner, "inner")), "outer")
    play(envs, 60)
    steps = stepscope.open_run().steps()
    assert steps.groupby("stream").size().to_dict() == {"outer/0": 62, "outer/1": 62}


@pytest.mark.parametrize("size", [4, 300])
def test_steps_leak_nothing_and_the_env_is_freed_with_its_proxy(size):
    envs = stepscope.watch(VecEnv(size, shape=(2,)))

    def held_after(steps):
        play(envs, steps)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(None), sys.getrefcount(True)

    before, after = held_after(400), held_after(600)
    assert np.abs(np.subtract(after, before)).max() < 300
    env = weakref.ref(envs._stepscope_env)
    envs = None
    assert env() is None
