"""The two faults that the demo injects. stepscope is told nothing of them, and finds both."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from stepscope.store.schema import Array

BALLAST_BYTES = 150_000_000


class FaultyCamera(gym.Wrapper[Array, int, Array, int]):
    """Freezes on a warped picture while memory is high, and goes black after a slow update."""

    def __init__(self, env: gym.Env[Array, int], frozen_episodes: set[int]) -> None:
        super().__init__(env)
        self._frozen_episodes = frozen_episodes
        self._episode = -1
        self._ballast: Array | None = None
        self._frozen: Array | None = None
        self._is_black = False

    def reset(self, **arguments: Any) -> tuple[Array, dict[str, Any]]:
        frame, info = self.env.reset(**arguments)
        self._episode += 1
        self._is_black = False
        self._ballast = self._frozen = None
        if self._episode in self._frozen_episodes:
            self._ballast = np.ones(BALLAST_BYTES, np.uint8)
            self._frozen = np.stack(
                [np.roll(row, int(20 * np.sin(y / 12)), 0) for y, row in enumerate(frame)]
            )
        return self._faulty(frame), info

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        return self._faulty(frame), reward, terminated, truncated, info

    def lose_context(self) -> None:
        self._is_black = True

    def _faulty(self, frame: Array) -> Array:
        if self._is_black:
            return np.zeros_like(frame)
        return frame if self._frozen is None else self._frozen.copy()
