# /// stack
# title = "dm_control with pixels"
# environment = "main"
# library = "dm_control"
# fault = "blank_frames"
# ///
"""Plays short episodes from a camera. With `--fault`, it goes black until the episode's end."""

import json
import os
import sys

os.environ["MUJOCO_GL"] = "osmesa"

import numpy as np
from dm_control import suite
from dm_control.suite.wrappers import action_scale, pixels

FAULT = {"stream": "walker", "episode": 2, "first_step": 8}

env = suite.load("walker", "walk", task_kwargs={"random": 0, "time_limit": 0.5})
env = action_scale.Wrapper(env, -1.0, 1.0)
camera = {"height": 64, "width": 64, "camera_id": 0}
env = pixels.Wrapper(env, pixels_only=False, render_kwargs=camera)
render = env.physics.render
random = np.random.default_rng(0)
steps, returns = 0, []
for episode in range(4):
    env.physics.render = render
    time_step, total, step = env.reset(), 0.0, 0
    while not time_step.last():
        step += 1
        if "--fault" in sys.argv and (episode, step) == (FAULT["episode"], FAULT["first_step"]):
            env.physics.render = lambda **options: 0 * render(**options)
        time_step = env.step(random.uniform(-1, 1, env.action_spec().shape))
        total += time_step.reward
    steps += step
    returns.append(total)
print("STACK", json.dumps(FAULT if "--fault" in sys.argv else {"steps": steps, "returns": returns}))
