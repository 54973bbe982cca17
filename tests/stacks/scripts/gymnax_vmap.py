# /// stack
# title = "gymnax, single and under `vmap`"
# environment = "main"
# library = "gymnax"
# fault = "non_finite"
# ///
"""Steps one env and then a batch, and last under `scan`, which cannot be seen and is not counted.

With `--fault`, gravity is NaN for one step.
"""

import json
import sys

import gymnax
import jax
import jax.numpy as jnp
from gymnax.wrappers import LogWrapper

FAULT = {"episode": 0, "first_step": 5}

env, params = gymnax.make("CartPole-v1")
env = LogWrapper(env)
key = jax.random.key(0)
steps, returns = 0, []

observation, state = env.reset(key, params)
for step in range(1, 2001):
    key, action_key, step_key = jax.random.split(key, 3)
    is_faulty = "--fault" in sys.argv and step == FAULT["first_step"]
    now = params.replace(gravity=float("nan")) if is_faulty else params
    action = env.action_space(params).sample(action_key)
    observation, state, reward, *_, info = env.step(step_key, state, action, now)
    steps += 1
    if info["returned_episode"]:
        returns.append(float(info["returned_episode_returns"]))

observations, states = jax.vmap(env.reset, (0, None))(jax.random.split(key, 4), params)
for _ in range(600):
    key, action_key, step_key = jax.random.split(key, 3)
    actions = jax.random.randint(action_key, (4,), 0, 2)
    observations, states, rewards, *_, info = jax.vmap(env.step, (0, 0, 0, None))(
        jax.random.split(step_key, 4), states, actions, params
    )
    steps += len(rewards)
    returns += info["returned_episode_returns"][info["returned_episode"]].tolist()


def push_left(state, key):
    _, state, reward, *_ = env.step(key, state, 0, params)
    return state, reward


_, rewards = jax.lax.scan(push_left, env.reset(key, params)[1], jax.random.split(key, 50))
assert jnp.isfinite(rewards).all()
print("STACK", json.dumps(FAULT if "--fault" in sys.argv else {"steps": steps, "returns": returns}))
