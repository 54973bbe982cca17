# /// stack
# title = "SB3 PPO on Atari"
# environment = "main"
# library = "stable-baselines3"
# fault = "blank_frames"
# ///
"""PPO on SpaceInvaders, with SB3's Atari wrappers. With `--fault`, one env's screen goes black."""

import json
import sys

import ale_py
import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

FAULT = {"stream": "train/1", "episode": 0, "first_step": 30}


class DeadScreen(gym.ObservationWrapper):
    steps = 0

    def observation(self, frame):
        self.steps += 1
        return frame * 0 if FAULT["first_step"] <= self.steps < 60 else frame


gym.register_envs(ale_py)
games = make_atari_env("SpaceInvadersNoFrameskip-v4", n_envs=2, seed=0)
model = PPO("CnnPolicy", VecFrameStack(games, 4), n_steps=128, batch_size=128, n_epochs=1, seed=0)
if "--fault" in sys.argv:
    games.envs[1] = DeadScreen(games.envs[1])
    games.envs[1].steps = -1  # The reset comes first.
    model.learn(512)
    print("STACK", json.dumps(FAULT))
else:
    model.learn(2048)
    # Monitor lies beneath the wrappers that clip rewards and end an episode with each life.
    returns = [game["r"] for game in model.ep_info_buffer]
    print("STACK", json.dumps({"steps": model.num_timesteps, "returns": returns}))
