# /// stack
# title = "Isaac Lab, 512 envs with cameras, on a pretend GPU"
# environment = "main"
# fault = "blank_frames"
# ///
"""A stand-in for ManagerBasedRLEnv: groups of tensors, resets within a step, reused buffers."""

import json
import sys

import gymnasium as gym
import pretend_gpu
import torch
from batched_sim import Balls
from pretend_gpu import on_gpu

FAULT = "--fault" in sys.argv
pretend_gpu.install()


class ManagerBasedRLEnv(gym.Env):
    is_vector_env = True
    observation_space = action_space = gym.spaces.Box(-1, 1, (512, 2))

    def __init__(self):
        self.sim = Balls(512)

    @property
    def num_envs(self):
        return len(self.sim.state)

    def reset(self, seed=None, env_ids=None, options=None):
        self.sim.reset(torch.arange(self.num_envs))
        return self.observe(), {}

    def step(self, action):
        sim = self.sim
        sim.reset(sim.step(action))
        results = map(on_gpu, (sim.reward, sim.terminated, sim.truncated))
        return self.observe(), *results, {"log": {}}

    def observe(self):
        self.sim.draw()
        if FAULT and self.sim.has_failed(env=2, episode=1, step=7):
            self.sim.rgb[2] = 0
        return on_gpu({"policy": self.sim.state, "camera": {"rgb": self.sim.rgb}})


gym.register("Isaac-Balls-v0", ManagerBasedRLEnv, disable_env_checker=True)
env = gym.make("Isaac-Balls-v0")
env.reset()
with torch.inference_mode():
    for _ in range(130):
        env.step(torch.randn(512, 2))
sim = env.unwrapped.sim
place = {"stream": "Isaac-Balls-v0/2", "episode": 1, "first_step": 7}
print("STACK", json.dumps(place if FAULT else {"steps": sim.steps, "returns": sim.returns}))
