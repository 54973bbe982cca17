"""The classes of env that `stepscope run` follows, each with all of its subclasses."""

from __future__ import annotations

# By the module that defines it: the class, then any methods that its probe records beyond
# `env_hooks.METHODS`.
ENV_CLASSES: dict[str, tuple[str, ...]] = {
    "gym.core": ("Env",),
    "gymnasium.core": ("Env",),
    "gymnasium.vector.vector_env": ("VectorEnv",),
}
