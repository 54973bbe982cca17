"""The classes of env that `stepscope run` follows, each with all of its subclasses."""

from __future__ import annotations

_POOL_METHODS = ("async_reset", "send", "recv")

# By the module that defines it: the class, or several with spaces between, then any methods that
# its probe records beyond `hooks.METHODS`.
ENV_CLASSES: dict[str, tuple[str, ...]] = {
    "dm_env._environment": ("Environment",),
    "envpool.python.envpool": ("EnvPoolMixin", *_POOL_METHODS),
    "gym.core": ("Env",),
    "gymnasium.core": ("Env",),
    "gymnasium.vector.vector_env": ("VectorEnv",),
    "gymnax.environments.environment": ("Environment",),
    "gymnax.wrappers.purerl": ("GymnaxWrapper",),
    "mjlab.envs.manager_based_rl_env": ("ManagerBasedRlEnv",),
    "pettingzoo.utils.env": ("ParallelEnv",),
    "pufferlib.environment": ("PufferEnv", *_POOL_METHODS),  # before version 3
    "pufferlib.pufferlib": ("PufferEnv", *_POOL_METHODS),
    "pufferlib.vector": ("Serial Multiprocessing Ray", *_POOL_METHODS),
    "robosuite.environments.base": ("MujocoEnv",),
    "robosuite.wrappers.wrapper": ("Wrapper",),
    "rsl_rl.env.vec_env": ("VecEnv",),
    "stable_baselines3.common.vec_env.base_vec_env": ("VecEnv",),
}
