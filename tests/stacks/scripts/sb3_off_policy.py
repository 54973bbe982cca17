# /// stack
# title = "SB3 SAC with an EvalCallback"
# environment = "main"
# library = "stable-baselines3"
# fault = "non_finite"
# ///
"""SAC on Pendulum, evaluated as it trains and after. With `--fault`, one reward is NaN."""

import json
import math
import sys

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

FAULT = {"stream": "train/0", "episode": 1, "first_step": 50}


class BrokenReward(gym.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return math.nan if self.steps == 200 + FAULT["first_step"] else reward


env = gym.make("Pendulum-v1")
if "--fault" in sys.argv:
    print("STACK", json.dumps(FAULT), flush=True)
    env = BrokenReward(env)
evaluation = EvalCallback(Monitor(gym.make("Pendulum-v1")), eval_freq=400, n_eval_episodes=2)
model = SAC("MlpPolicy", env, policy_kwargs={"net_arch": [64, 64]}, batch_size=64, seed=0)
model.learn(1200, callback=evaluation)
returns = [episode["r"] for episode in model.ep_info_buffer]
print(evaluate_policy(model, model.get_env(), n_eval_episodes=2))
if "--fault" not in sys.argv:
    print("STACK", json.dumps({"steps": model.num_timesteps, "returns": returns}))
