# /// stack
# title = "CleanRL-style DQN on Atari"
# environment = "main"
# library = "gymnasium"
# fault = "blank_frames"
# ///
"""One-file DQN behind the usual Atari wrappers. With `--fault`, the last one blacks out frames."""

import json
import random
import sys

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import atari_wrappers
from torch import nn

TOTAL_STEPS, LEARNING_STARTS, TRAIN_FREQUENCY, TARGET_FREQUENCY = 6000, 5200, 4, 500
BUFFER_SIZE, BATCH_SIZE, GAMMA = 100_000, 32, 0.99
FAULT = {"episode": 2, "first_step": 10} if "--fault" in sys.argv else None


class BlackOut(gym.ObservationWrapper):
    episode = -1

    def reset(self, **kwargs):
        self.episode, self.steps = self.episode + 1, -1
        return super().reset(**kwargs)

    def observation(self, frame):
        self.steps += 1
        is_due = self.episode == FAULT["episode"] and self.steps >= FAULT["first_step"]
        return np.zeros_like(frame) if is_due else frame


def make_env():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("BreakoutNoFrameskip-v4"))
    env = atari_wrappers.NoopResetEnv(env, noop_max=30)
    env = atari_wrappers.MaxAndSkipEnv(env, skip=4)
    env = atari_wrappers.FireResetEnv(atari_wrappers.EpisodicLifeEnv(env))
    env = gym.wrappers.ResizeObservation(atari_wrappers.ClipRewardEnv(env), (84, 84))
    env = gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(env), 4)
    return BlackOut(env) if FAULT else env


def network(actions):
    return nn.Sequential(
        nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(), nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),
        nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(),
        nn.Linear(512, actions),
    )  # fmt: skip


gym.register_envs(ale_py)
random.seed(1)
np.random.seed(1)
torch.manual_seed(1)
envs = gym.vector.SyncVectorEnv([make_env], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
envs.action_space.seed(1)
q_network, target_network = (network(envs.single_action_space.n) for _ in range(2))
optimizer = torch.optim.Adam(q_network.parameters(), lr=1e-4)
frames, next_frames = np.zeros((2, BUFFER_SIZE, *envs.single_observation_space.shape), np.uint8)
actions, rewards, dones = np.zeros((3, BUFFER_SIZE), np.float32)

returns = []
obs, _ = envs.reset(seed=1)
for global_step in range(400 if FAULT else TOTAL_STEPS):
    if random.random() < max(0.01, 1 - global_step / 20_000):
        action = envs.action_space.sample()
    else:
        action = q_network(torch.Tensor(obs) / 255).argmax(dim=1).numpy()
    next_obs, reward, terminated, truncated, infos = envs.step(action)
    if "episode" in infos.get("final_info", {}):
        returns.append(float(infos["final_info"]["episode"]["r"][0]))
    frames[global_step] = obs[0]
    next_frames[global_step] = infos["final_obs"][0] if truncated[0] else next_obs[0]
    actions[global_step], rewards[global_step] = action[0], reward[0]
    dones[global_step], obs = terminated[0], next_obs

    if global_step > LEARNING_STARTS and global_step % TRAIN_FREQUENCY == 0:
        batch = np.random.randint(0, global_step, BATCH_SIZE)
        with torch.no_grad():
            best = target_network(torch.Tensor(next_frames[batch]) / 255).max(dim=1).values
            target = torch.Tensor(rewards[batch]) + GAMMA * best * torch.Tensor(1 - dones[batch])
        values = q_network(torch.Tensor(frames[batch]) / 255)
        chosen = values.gather(1, torch.Tensor(actions[batch]).long()[:, None]).squeeze()
        optimizer.zero_grad()
        nn.functional.mse_loss(target, chosen).backward()
        optimizer.step()
    if global_step > LEARNING_STARTS and global_step % TARGET_FREQUENCY == 0:
        target_network.load_state_dict(q_network.state_dict())
envs.close()
print("STACK", json.dumps(FAULT or {"steps": global_step + 1, "returns": returns}))
