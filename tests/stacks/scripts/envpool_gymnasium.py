# /// stack
# title = "envpool, Gymnasium API"
# environment = "main"
# library = "envpool"
# fault = "non_finite"
# ///
"""envpool keeps no returns, so they are summed here. Its `elapsed_step` is 0 at a reset."""

import json
import sys

import envpool
import numpy as np

FAULT = "--fault" in sys.argv
envs = envpool.make("Pendulum-v1", env_type="gymnasium", num_envs=4, max_episode_steps=50)
random = np.random.default_rng(0)
steps, totals, returns = 0, np.zeros(4), []
envs.reset()
for call in range(1, 300):
    actions = random.uniform(-2, 2, (4, 1))
    if FAULT and call == 51 + 12:
        actions[2] = np.nan
    _, rewards, terminated, truncated, info = envs.step(actions)
    steps += int(np.count_nonzero(info["elapsed_step"]))
    totals += rewards
    returns += totals[terminated | truncated].tolist()
    totals[terminated | truncated] = 0
place = {"episode": 1, "first_step": 12}
print("STACK", json.dumps(place if FAULT else {"steps": steps, "returns": returns}))
