# /// stack
# title = "envpool, dm_env API, asynchronous"
# environment = "main"
# library = "envpool"
# fault = "non_finite"
# ///
"""envpool keeps no returns, so they are summed here, by its step types and env ids."""

import json
import sys

import envpool
import numpy as np

FAULT = "--fault" in sys.argv
envs = envpool.make_dm("Pendulum-v1", num_envs=8, batch_size=3, max_episode_steps=50)
random = np.random.default_rng(0)
steps, totals, returns, results = 0, np.zeros(8), [], np.zeros(8, int)
envs.async_reset()
for _ in range(1000):
    step = envs.recv()
    ids = step.observation.env_id
    steps += int(np.count_nonzero(step.step_type != 0))
    totals[ids] += step.reward
    ended = ids[step.step_type == 2]
    returns += totals[ended].tolist()
    totals[ended] = 0
    results[ids] += 1
    actions = random.uniform(-2, 2, (3, 1))
    if FAULT:
        actions[(ids == 5) & (results[ids] == 51 + 12)] = np.nan
    envs.send(actions, ids)
place = {"episode": 1, "first_step": 12}
print("STACK", json.dumps(place if FAULT else {"steps": steps, "returns": returns}))
