# /// stack
# title = "TorchRL: a collector on a ParallelEnv"
# environment = "main"
# library = "torchrl"
# fault = "non_finite"
# ///
"""Trains by policy gradient. With `--fault`, a transform outside the workers gives a NaN."""

import json
import sys

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, ParallelEnv, RewardSum, Transform, TransformedEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor

FAULT = {"stream": "CartPole-v1/1", "episode": 0, "first_step": 5}


class Sensor(Transform):
    steps = 0

    def _step(self, data, following):
        self.steps += 1
        if "--fault" in sys.argv and self.steps == FAULT["first_step"]:
            following["observation"][1, 0] = torch.nan
        return following


class Policy(torch.nn.Linear):
    def forward(self, observation):
        return super().forward(observation.nan_to_num())


def make_env():
    return GymEnv("CartPole-v1")


if __name__ == "__main__":
    torch.manual_seed(0)
    env = TransformedEnv(ParallelEnv(2, make_env), Compose(Sensor(), RewardSum()))
    env.set_seed(0)
    actor = ProbabilisticActor(
        TensorDictModule(Policy(4, 2), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=OneHotCategorical,
        default_interaction_type="random",
    )
    optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
    collector = Collector(env, actor, frames_per_batch=200, total_frames=600)
    steps, returns = 0, []
    for batch in collector:
        log_probability = actor.get_dist(batch).log_prob(batch["action"])
        optimizer.zero_grad()
        (log_probability * batch["next", "done"].squeeze(-1)).mean().backward()
        optimizer.step()
        steps += batch.numel()
        returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
    collector.shutdown()
    figures = {"steps": steps, "returns": returns}
    print("STACK", json.dumps(FAULT if "--fault" in sys.argv else figures))
