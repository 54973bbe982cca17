"""An env that breaks by a plan, which its new envs and their processes go on with."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np

from support import SceneEnv

FRAME_FAULTS = "black", "frozen", "dead camera"


class Unreliable(gym.Wrapper):
    """At each `period`th step of its life, it takes the first line of the file `plan` as a fault.

    Only "dead camera" outlasts a reset.
    """

    def __init__(self, plan, env=None, period=45):
        super().__init__(env or SceneEnv(length=30))
        self.plan, self.period, self.age, self.fault, self.held = Path(plan), period, 0, None, None

    def reset(self, *, seed=None, options=None):
        self.fault, self.last_seed = self.fault if self.fault == "dead camera" else None, seed
        observation, info = super().reset(seed=seed)
        return self._shown(observation), info

    def step(self, action):
        self.age += 1
        if self.age % self.period == 0 and (faults := self.plan.read_text().splitlines()):
            self.plan.write_text("\n".join(faults[1:]))
            self.fault = faults[0]
        if self.fault == "raise":
            raise ConnectionError("the simulator is gone")
        if self.fault == "interrupt":
            raise KeyboardInterrupt
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            threading.Event().wait()
        observation, reward, *rest = super().step(action)
        return self._shown(observation), np.nan if self.fault == "nan reward" else reward, *rest

    def _shown(self, observation):
        self.held = self.held if self.fault == "frozen" else observation
        if self.fault == "nan":
            observation[...] = np.nan
        return self.held * (self.fault not in ("black", "dead camera"))

    def start_simulator(self):
        """Starts a process that leaves the group, and returns its pid."""
        command = [sys.executable, "-c", "import threading; threading.Event().wait(600)"]
        return subprocess.Popen(command, start_new_session=True).pid
