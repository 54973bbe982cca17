# /// stack
# title = "robosuite with two cameras"
# environment = "robosuite"
# library = "robosuite"
# fault = "blank_frames"
# ///
"""Moves an arm at random. With `--fault`, the renderer gives zeros until the next reset."""

import json
import os
import sys

os.environ["MUJOCO_GL"] = "osmesa"
os.environ["NUMBA_DISABLE_JIT"] = "1"  # Compiling would take longer than the whole run.

import numpy as np
import robosuite

FAULT = {"stream": "Lift", "episode": 1, "first_step": 4}

env = robosuite.make(
    "Lift",
    robots="Panda",
    has_renderer=False,
    camera_names=["agentview", "robot0_eye_in_hand"],
    camera_heights=48,
    camera_widths=48,
    reward_shaping=True,
    horizon=15,
    hard_reset=False,
)
render = env.sim.render
random = np.random.default_rng(0)
steps, returns = 0, []
for episode in range(2):
    env.sim.render = render
    observation, total, done = env.reset(), 0.0, False
    while not done:
        place = episode, env.timestep + 1
        if "--fault" in sys.argv and place == (FAULT["episode"], FAULT["first_step"]):
            env.sim.render = lambda **options: 0 * render(**options)
        observation, reward, done, info = env.step(random.uniform(*env.action_spec))
        total += reward
    steps += env.timestep
    returns.append(total)
env.close()
print("STACK", json.dumps(FAULT if "--fault" in sys.argv else {"steps": steps, "returns": returns}))
