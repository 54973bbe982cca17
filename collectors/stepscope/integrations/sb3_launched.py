"""Under `stepscope run`: gives each Stable-Baselines3 model a watched VecEnv and the callback."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from stepscope.integrations.sb3 import StepscopeCallback
from stepscope.probes.envs.proxy import Watched
from stepscope.probes.watch import watch

__all__: list[str] = []  # None of it is for users.


def patch(module: ModuleType) -> None:
    algorithm = module.BaseAlgorithm
    wrap_env, init_callback = algorithm._wrap_env, algorithm._init_callback

    @functools.wraps(wrap_env)
    def wrap_and_watch(*args: Any, **kwargs: Any) -> Any:
        return _with_watched_core(wrap_env(*args, **kwargs))

    @functools.wraps(init_callback)
    def init_with_ours(self: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
        if callback is None:
            callback = []
        elif not isinstance(callback, (list, module.BaseCallback)):
            callback = module.ConvertCallback(callback)
        callbacks = callback if isinstance(callback, list) else [callback]
        ours = [] if any(map(_holds_ours, callbacks)) else [StepscopeCallback()]
        return init_callback(self, [*callbacks, *ours], *args, **kwargs)

    algorithm._wrap_env = staticmethod(wrap_and_watch)
    algorithm._init_callback = init_with_ours


def _with_watched_core(env: Any) -> Any:
    """Below the VecEnv wrappers, so that a saved VecNormalize holds nothing of stepscope's."""
    if isinstance(env, Watched):
        return env
    if not hasattr(env, "venv"):
        return watch(env, "train")
    env.venv = _with_watched_core(env.venv)
    return env


def _holds_ours(callback: Any) -> bool:
    inner = getattr(callback, "callbacks", ())
    return isinstance(callback, StepscopeCallback) or any(map(_holds_ours, inner))
