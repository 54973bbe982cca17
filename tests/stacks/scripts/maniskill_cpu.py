# /// stack
# title = "ManiSkill, one env on the CPU"
# environment = "main"
# library = "mani-skill"
# fault = "non_finite"
# ///
"""A task with nothing to draw, since ManiSkill's own need Vulkan. On the CPU it runs one env."""

import json
import sys

import gymnasium as gym
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.utils.registration import register_env
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from sapien import Pose

FAULT = "--fault" in sys.argv


@register_env("Reach-v1", max_episode_steps=30)
class Reach(BaseEnv):
    def _load_agent(self, options):
        super()._load_agent(options, Pose())

    def _initialize_episode(self, env_idx, options):
        self.agent.reset(self.agent.keyframes["rest"].qpos + 0.05 * torch.rand(9).numpy())

    def _get_obs_extra(self, info):
        place = self.agent.tcp.pose.p
        return {"tcp": place * torch.nan if FAULT and calls == 30 + 8 else place}

    def compute_normalized_dense_reward(self, obs, action, info):
        return 1 - self.agent.tcp.pose.p.norm(dim=1)


calls = 0
env = gym.make("Reach-v1", robot_uids="panda", obs_mode="state", render_backend="none")
envs = ManiSkillVectorEnv(env, record_metrics=True)
envs.reset(seed=0)
envs.action_space.seed(0)
steps, returns = 0, []
while calls < 150:
    calls += 1
    *_, info = envs.step(envs.action_space.sample())
    if "final_info" in info:
        episode = info["final_info"]["episode"]
        steps += int(episode["episode_len"].sum())
        returns += episode["return"].tolist()
envs.close()
place = {"episode": 1, "first_step": 8}
print("STACK", json.dumps(place if FAULT else {"steps": steps, "returns": returns}))
