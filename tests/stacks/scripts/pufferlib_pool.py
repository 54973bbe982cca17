# /// stack
# title = "PufferLib, two workers, asynchronous"
# environment = "pufferlib"
# library = "pufferlib"
# fault = "non_finite"
# ///
"""Steps its pool as its own trainer does. The returns are those of its `EpisodeStats`."""

import json
import sys

import gymnasium as gym
import numpy as np
import pufferlib.emulation
import pufferlib.postprocess
import pufferlib.vector

FAULT = "--fault" in sys.argv


class Spoil(gym.ObservationWrapper):
    """Has a NaN at step 5 of the third episode. `EpisodeStats` resets once by itself."""

    episode, steps = -2, 0

    def reset(self, **kwargs):
        self.episode, self.steps = self.episode + 1, -1
        return super().reset(**kwargs)

    def observation(self, observation):
        self.steps += 1
        return (
            observation * np.nan if FAULT and (self.episode, self.steps) == (2, 5) else observation
        )


def make_env():
    env = pufferlib.postprocess.EpisodeStats(Spoil(gym.make("CartPole-v1")))
    return pufferlib.emulation.GymnasiumPufferEnv(env)


backend = pufferlib.vector.Multiprocessing
envs = pufferlib.vector.make(make_env, backend=backend, num_envs=8, num_workers=2, batch_size=4)
random = np.random.default_rng(0)
steps, returns = 0, []
envs.async_reset(seed=0)
for _ in range(400):
    _, rewards, _, _, infos, _, _ = envs.recv()
    steps += int(rewards.sum())  # 1 at each step, and 0 at a reset
    returns += [info["episode_return"] for info in infos]
    envs.send(random.integers(0, 2, 4))
envs.close()
place = {"episode": 2, "first_step": 5}
print("STACK", json.dumps(place if FAULT else {"steps": steps, "returns": returns}))
