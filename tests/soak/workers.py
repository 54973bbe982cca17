"""Plays the same round with 16 workers for a time, and prints each distinct result.

Collections and thread switches are frequent, and the workers pause in deep calls, which makes a
rare race with a sampler frequent. Usage: workers.py SECONDS [watch]
"""

import gc
import sys
import threading
import time

import gymnasium as gym

WORKERS = 16
STEPS_A_ROUND = 60
IS_WATCHED = "watch" in sys.argv


def descend(depth):
    return descend(depth - 1) if depth else sum(range(3000))


class Pausing(gym.Wrapper):
    def step(self, action):
        if self.np_random.random() < 0.01:
            end = time.monotonic() + 0.3
            while time.monotonic() < end:
                descend(400)
                descend(300)
        return super().step(action)


def watched(env):
    return __import__("stepscope").watch(env) if IS_WATCHED else env


def stir():
    gc.set_threshold(1)
    sys.setswitchinterval(1e-5)


def make():
    stir()
    return watched(Pausing(gym.make("CartPole-v1")))


def play(envs):
    envs.reset(seed=0)
    envs.action_space.seed(0)
    observations = (envs.step(envs.action_space.sample())[0] for _ in range(STEPS_A_ROUND))
    return sum(float(batch.sum()) for batch in observations)


def main():
    if IS_WATCHED:
        __import__("stepscope").start()
    envs = watched(gym.vector.AsyncVectorEnv([make] * WORKERS))
    results, end = {play(envs)}, time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        helper = threading.Thread(target=descend, args=(400,))
        helper.start()
        results.add(play(envs))
        helper.join()
    envs.close()
    print(results, [worker.exitcode for worker in envs.processes], threading.active_count())


if __name__ == "__main__":
    main()
