"""What `watch` adds to a step, as a share of that step: `python benchmarks/overhead.py`.

A watched and an unwatched copy of each env play the same seeded actions, in short alternating
blocks, so that both meet the same machine noise. The figure is the median over the blocks. It
includes resets, new segments and kept frames, with the monitor running and default settings.
"""

import itertools
import statistics
import tempfile
import time

import ale_py
import gymnasium as gym
import numpy as np
from xxhash import xxh3_64_intdigest

import stepscope

gym.register_envs(ale_py)


def play(env, actions):
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return (time.perf_counter() - start) / len(actions)


def play_vector(env, actions):
    start = time.perf_counter()
    for action in actions:
        env.step(action)
    return (time.perf_counter() - start) / len(actions)


def compare(make, draw_actions, blocks, player=play):
    """Seconds for a plain step, and seconds that watching adds."""
    plain, watched = make(), stepscope.watch(make())
    plain.reset(seed=0)
    watched.reset(seed=0)
    random = np.random.default_rng(0)
    bare, added = [], []
    for block in range(blocks):
        actions = draw_actions(random)
        order = (plain, watched) if block % 2 else (watched, plain)
        times = {id(env): player(env, actions) for env in order}
        bare.append(times[id(plain)])
        added.append(times[id(watched)] - times[id(plain)])
    watched.close()
    return statistics.median(bare), statistics.median(added)


class Camera:
    """Hands out ready frames, so that nothing but the recorder is timed."""

    def __init__(self):
        scene = np.add.outer(np.arange(480), np.arange(640)).astype(np.uint8)
        self.frames = itertools.cycle([np.dstack([scene + shift] * 3) for shift in range(8)])

    def reset(self, seed=None):
        return next(self.frames), {}

    def step(self, action):
        return next(self.frames), 0.0, False, False, {}

    def close(self):
        pass


def hash_time():
    frames = Camera().frames
    times = []
    for _ in range(40):
        start = time.perf_counter()
        for _ in range(100):
            xxh3_64_intdigest(next(frames))
        times.append((time.perf_counter() - start) / 100)
    return statistics.median(times)


def row(name, reference, added, target):
    print(f"{name:44}{reference * 1e6:9.2f}{added * 1e6:9.3f}{added / reference:9.1%}{target:>8}")


def main():
    print(f"{'':44}{'base µs':>9}{'added µs':>9}{'share':>9}{'target':>8}")
    with tempfile.TemporaryDirectory() as store, stepscope.start(store=store):
        cartpole, added = compare(
            lambda: gym.make("CartPole-v1"), lambda random: random.integers(2, size=2000), 200
        )
        row("CartPole-v1 step, random policy", cartpole, added, "20%")
        pong, added = compare(
            lambda: gym.make("ALE/Pong-v5"), lambda random: random.integers(6, size=50), 400
        )
        row("ALE Pong step, frames checked", pong, added, "3%")
        _, added = compare(Camera, lambda random: range(100), 40)
        row("640x480 frame, against hashing it", hash_time(), added, "200%")
        for size in (16, 1024):
            _, added = compare(
                lambda size=size: gym.make_vec("CartPole-v1", num_envs=size),
                lambda random, size=size: random.integers(2, size=(200, size)),
                40,
                play_vector,
            )
            row(f"each of {size:,} CartPoles, against a single step", cartpole, added / size, "")


if __name__ == "__main__":
    main()
