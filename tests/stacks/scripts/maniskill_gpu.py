# /// stack
# title = "ManiSkill, 16 envs with partial resets, on a pretend GPU"
# environment = "main"
# fault = "non_finite"
# ///
"""A stand-in for BaseEnv with many envs, which resets none by itself."""

import json
import sys

import gymnasium as gym
import pretend_gpu
import torch
from batched_sim import Balls
from pretend_gpu import on_gpu, on_host

FAULT = "--fault" in sys.argv
pretend_gpu.install()


class BaseEnv(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (16, 2))

    def __init__(self):
        self.num_envs, self.sim = 16, Balls(16)

    def reset(self, seed=None, options=None):
        self.sim.reset(on_host(options["env_idx"]) if options else torch.arange(self.num_envs))
        return self.observe(), {"reconfigure": False}

    def step(self, action):
        sim = self.sim
        sim.step(action)
        return self.observe(), *map(on_gpu, (sim.reward, sim.terminated, sim.truncated)), {}

    def observe(self):
        self.sim.draw()
        qpos = self.sim.state.clone()
        if FAULT and self.sim.has_failed(env=11, episode=2, step=5):
            qpos[11, 0] = torch.nan
        cameras = {"base_camera": {"rgb": self.sim.rgb.clone()}}
        return on_gpu({"agent": {"qpos": qpos}, "sensor_data": cameras})


gym.register("RollBall-v1", BaseEnv, disable_env_checker=True)
env = gym.make("RollBall-v1")
env.reset(seed=0)
for _ in range(200):
    _, _, terminated, truncated, _ = env.step(torch.randn(16, 2))
    dones = on_host(terminated | truncated)
    if dones.any():
        env.reset(options={"env_idx": on_gpu(torch.arange(16)[dones])})
env.close()
sim = env.unwrapped.sim
place = {"stream": "RollBall-v1/11", "episode": 2, "first_step": 5}
print("STACK", json.dumps(place if FAULT else {"steps": sim.steps, "returns": sim.returns}))
