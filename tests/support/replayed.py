"""Envs to replay: one of each family, and some with faults of known origin."""

import ctypes
import os
import signal
import threading

import gymnasium as gym
import numpy as np

FAMILIES = {
    "classic control": "CartPole-v1",
    "toy text": "FrozenLake8x8-v1",
    "MiniGrid": "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0",
    "MuJoCo": "Hopper-v5",
    "Atari with sticky actions": "ale_py:ALE/Breakout-v5",
}


def make_family(family):
    return gym.make(FAMILIES[family])


class Brittle(gym.Env):
    """Episodes of 10 steps. Step 7 has the fault in all but those that begin with a seed."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.is_seeded = 0, seed is not None
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        if isinstance(action, Exception):
            raise action
        self.steps += 1
        observation = self.np_random.random(2, np.float32)
        fault = self.fault if self.steps == 7 and not self.is_seeded else None
        if fault == "nan":
            observation[0] = np.nan
        elif fault == "far":
            observation[0] = 1000
        elif fault == "raise":
            raise ValueError("brittle")
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "hang":
            threading.Event().wait()
        elif fault == "kill" and "IS_RECORDING" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return observation, 1.0, False, self.steps >= 10, {}

    def render(self):
        return None


class Restless(Brittle):
    """Draws from the global generator."""

    def __init__(self):
        super().__init__(None)

    def step(self, action):
        return np.random.random(2).astype(np.float32), *super().step(action)[1:]


class BlackCamera(gym.ObservationWrapper):
    """Shows black from one step of one episode to its end."""

    def __init__(self, env, episode, step):
        super().__init__(env)
        self.onset, self.episode = (episode, step), -1

    def reset(self, **arguments):
        self.episode, self.steps = self.episode + 1, -1
        return super().reset(**arguments)

    def observation(self, frame):
        self.steps += 1
        return frame * (self.episode != self.onset[0] or self.steps < self.onset[1])
