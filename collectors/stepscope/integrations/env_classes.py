"""The classes of env that `stepscope run` follows, each with all of its subclasses."""

from __future__ import annotations

# By the module that defines it: the class, then any methods that its probe records beyond
# `env_hooks.METHODS`.
ENV_CLASSES: dict[str, tuple[str, ...]] = {
    "dm_env._environment": ("Environment",),
    "gym.core": ("Env",),
    "gymnasium.core": ("Env",),
    "gymnasium.vector.vector_env": ("VectorEnv",),
    "gymnax.environments.environment": ("Environment",),
    "gymnax.wrappers.purerl": ("GymnaxWrapper",),
    "pettingzoo.utils.env": ("ParallelEnv",),
    "robosuite.environments.base": ("MujocoEnv",),
    "robosuite.wrappers.wrapper": ("Wrapper",),
    "stable_baselines3.common.vec_env.base_vec_env": ("VecEnv",),
}
