"""What `stepscope run` adds to a step: the same loops, in turn with and without the launcher."""

import json
import subprocess
import sys
import tempfile
import time

ROUNDS, BLOCKS = 3, 15


def fastest_step(env, action, steps):
    """Returns the CPU seconds of a step, in the fastest block."""
    env.reset(seed=0)
    blocks = []
    for _ in range(BLOCKS):
        start = time.thread_time()
        for _ in range(steps):
            if env.step(action)[2] is True:
                env.reset()
        blocks.append((time.thread_time() - start) / steps)
    return min(blocks)


def play():
    import ale_py
    import gymnasium as gym
    import numpy as np

    gym.register_envs(ale_py)
    doubled = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda one: 2 * one, None)
    cases = {
        "CartPole": (gym.make("CartPole-v1"), 0, 2000),
        "CartPole in an observation wrapper": (doubled, 0, 2000),
        "16 CartPoles": (gym.make_vec("CartPole-v1", 16, "sync"), np.zeros(16, int), 200),
        "Pong": (gym.make("ALE/Pong-v5"), 0, 40),
    }
    print(json.dumps({name: fastest_step(*case) for name, case in cases.items()}))


def measure(*prefix):
    command = [*prefix, sys.executable, __file__, "--play"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        launcher = sys.executable, "-m", "stepscope", "run", "--store", store, "--"
        rounds = [(measure(), measure(*launcher)) for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        plain, launched = (min(pair[side][name] for pair in rounds) for side in (0, 1))
        print(f"{name}: {1e6 * (launched - plain):.1f} µs more, {launched / plain - 1:.0%}")


if __name__ == "__main__":
    play() if "--play" in sys.argv else main()
