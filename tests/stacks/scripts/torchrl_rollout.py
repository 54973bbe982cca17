# /// stack
# title = "TorchRL: `rollout`, single and batched"
# environment = "main"
# library = "torchrl"
# edit = "`watch(env)`"
# fault = "non_finite"
# ///
"""Steps envs in each way that TorchRL has. With `--fault`, a transform gives a NaN."""

import json
import sys

import torch
from torchrl.envs import Compose, GymEnv, RewardSum, SerialEnv, StepCounter, Transform

import stepscope

FAULT = {"stream": "CartPole-v1", "episode": 2, "first_step": 4}


class Sensor(Transform):
    episode = -1

    def _reset(self, data, first):
        self.episode += 1
        return first

    def _step(self, data, following):
        place = self.episode, following["step_count"].item()
        if "--fault" in sys.argv and place == (FAULT["episode"], FAULT["first_step"]):
            following["observation"][0] = torch.nan
        return following


figures = {"steps": 0, "returns": []}


def count(data):
    figures["steps"] += data.numel()
    figures["returns"] += data["next", "episode_reward"][data["next", "done"]].tolist()


torch.manual_seed(0)
env = stepscope.watch(GymEnv("CartPole-v1"))
env = env.append_transform(Compose(StepCounter(20), RewardSum(), Sensor()))
env.set_seed(0)
for _ in range(4):
    count(env.rollout(100))
count(env.rollout(150, break_when_any_done=False))
data = env.reset()
for _ in range(50):
    transition, data = env.step_and_maybe_reset(env.rand_action(data))
    count(transition)
env.close()

envs = SerialEnv(3, lambda: GymEnv("CartPole-v1")).append_transform(RewardSum())
envs = stepscope.watch(envs, "batch")
envs.set_seed(0)
count(envs.rollout(100, break_when_any_done=False))
# An env that has ended is not stepped again, and its last transition is repeated as padding.
for padded in envs.rollout(500, break_when_any_done=False, break_when_all_done=True):
    count(padded[: padded["next", "done"].flatten().tolist().index(True) + 1])
envs.close()
print("STACK", json.dumps(FAULT if "--fault" in sys.argv else figures))
