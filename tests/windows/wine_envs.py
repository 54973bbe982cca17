"""What the programs under Wine import."""

import ctypes
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import stepscope

__all__ = ["Camera", "Path", "ctypes", "gym", "os", "play", "stepscope", "sys", "time", "violate"]


class Camera(gym.Env):
    """Episodes of 20 steps. `fault` is called at episode 2, step 5. True turns it black."""

    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.episode = fault, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps, self.is_black = self.episode + 1, 0, False
        self.moment = self.np_random.random() * 100
        return self._frame(), {}

    def step(self, action):
        self.steps += 1
        if self.fault and (self.episode, self.steps) == (2, 5):
            self.is_black = self.fault() is True
        return self._frame(), 1.0, self.steps == 20, False, {}

    def _frame(self):
        rows, columns = np.mgrid[:32, :32]
        phase = (rows + 2 * columns) / 9 + self.moment + self.steps / 7
        waves = np.dstack([np.sin(phase + shift) for shift in (0, 2, 4)])
        return (128 + 90 * waves).astype(np.uint8) * (not self.is_black)


def play(env, episodes):
    for episode in range(episodes):
        env.reset(seed=None if episode else 0)
        while not any(env.step(0)[2:4]):
            pass


def violate():
    """An access violation that nothing handles. ctypes would turn its own into an exception."""
    import faulthandler

    faulthandler._read_null()
