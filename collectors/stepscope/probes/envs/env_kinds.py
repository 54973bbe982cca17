"""Tells the env APIs apart by their shape. No env library is imported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

# Gymnasium's autoreset modes.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"

UNKNOWN = object()  # an observation that cannot be hashed
_MAX_WRAPPER_DEPTH = 100


def _own(env: Any, name: str) -> Any:
    """Returns an attribute of this very layer, or None.

    `getattr` would call a wrapper's `__getattr__`, which may warn. Reading `__dict__` would
    slow every attribute of the env from then on, by 8% of a CartPole step on Python 3.11.
    """
    try:
        return object.__getattribute__(env, name)
    except Exception:
        return None


def _layers(env: Any) -> list[Any]:
    """Returns the env and what it wraps, outermost first."""
    found = []
    for _ in range(_MAX_WRAPPER_DEPTH):
        if (watched := _own(env, "_stepscope_env")) is not None:
            env = watched
        found.append(env)
        inner = _own(env, "env")
        env = _own(env, "venv") if inner is None else inner
        if not hasattr(type(env), "step"):
            break
    return found


def _class_names(env: Any) -> set[str]:
    return {
        f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in env.__class__.__mro__
    }


def default_name(env: Any) -> str:
    innermost = _layers(env)[-1]
    identifier = getattr(_own(innermost, "spec"), "id", None)
    if isinstance(identifier, str):
        return identifier.rpartition("/")[2]
    return str(innermost.__class__.__name__)


def vector_size(env: Any) -> int | None:
    """Returns the number of envs in a vector env, and None for any other env."""
    for layer in _layers(env):
        is_declared = getattr(type(layer), "is_vector_env", False) is True or any(
            name.endswith((".VectorEnv", ".VecEnv")) for name in _class_names(layer)
        )
        size = _own(layer, "num_envs")
        if isinstance(size, (int, np.integer)) and (is_declared or size > 1):
            return int(size)
    return None


def parallel_agents(env: Any) -> list[Any]:
    """Returns the agents of an env with PettingZoo's parallel API; none for any other env."""
    chain = _layers(env)
    # A turn-based env has them too, but its `step` returns nothing.
    if hasattr(type(chain[0]), "agent_iter"):
        return []
    declared = (_own(layer, "possible_agents") for layer in chain)
    return next((list(agents) for agents in declared if isinstance(agents, (list, tuple))), [])


def autoreset_mode(env: Any) -> str:
    innermost = _layers(env)[-1]
    # The attribute first: vector envs write their mode into a metadata dict that they share.
    mode = _own(innermost, "autoreset_mode")
    metadata = getattr(env, "metadata", None)
    is_gymnasium = "gymnasium.VectorEnv" in _class_names(innermost)
    if mode is None and is_gymnasium and isinstance(metadata, Mapping):
        mode = metadata.get("autoreset_mode")
    mode = getattr(mode, "value", mode)
    if mode in (NEXT_STEP, SAME_STEP, DISABLED):
        return str(mode)
    is_before_1_0 = getattr(sys.modules.get("gymnasium"), "__version__", "0.").startswith("0.")
    is_envpool = any(name.startswith("envpool.") for name in _class_names(innermost))
    return NEXT_STEP if is_envpool or (is_gymnasium and not is_before_1_0) else SAME_STEP


def worker_processes(env: Any) -> list[Any]:
    processes = _own(_layers(env)[-1], "processes")
    return list(processes) if isinstance(processes, (list, tuple)) else []


def has_wrapper(env: Any, name: str) -> bool:
    """Whether any layer is of the class named as in "gymnasium.Autoreset"."""
    return any(name in _class_names(layer) for layer in _layers(env))


def observation_of_reset(env: Any, result: Any) -> Any:
    if type(result) is tuple and len(result) == 2 and isinstance(result[1], (dict, Mapping)):
        if type(result[0]) is np.ndarray and not result[1]:
            return result[0]
        # Under the old API, a Tuple observation that ends in a Dict looks like (observation, info).
        spaces = getattr(getattr(env, "observation_space", None), "spaces", None)
        is_pair = isinstance(spaces, (tuple, list)) and len(spaces) == 2
        return result if is_pair and not isinstance(result[0], (tuple, list)) else result[0]
    if type(result) is tuple and len(result) == 2 and has_wrapper(env, "gymnasium.DictInfoToList"):
        return result[0]
    return result.observation if hasattr(result, "step_type") else result


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any]:
    """Returns the observation, the reward, and whether the episode terminated or was truncated."""
    if hasattr(result, "step_type"):  # dm_env
        is_last = result.step_type == 2
        is_terminal = is_last and not np.any(result.discount)
        return result.observation, result.reward, is_terminal, is_last and not is_terminal
    if not isinstance(result, (tuple, list)) or not 3 <= len(result) <= 5:
        return (UNKNOWN if result is None else result), None, False, False
    if len(result) == 5:
        return result[0], result[1], result[2], result[3]
    info = result[3] if len(result) == 4 else None
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated") is True:
        return result[0], result[1], False, result[2]
    return result[0], result[1], result[2], False


def as_truncated(result: Any) -> Any:
    """Returns a step's result with the episode cut short; None if its API cannot say so."""
    if type(result) is tuple and len(result) == 5:
        return (*result[:3], True, result[4])
    if type(result) is tuple and len(result) == 4 and isinstance(result[3], Mapping):
        return (*result[:2], True, {**result[3], "TimeLimit.truncated": True})
    if hasattr(result, "step_type") and hasattr(result, "_replace"):
        return result._replace(step_type=type(result.step_type)(2))
    return None


def final_observation(info: Any, member: int) -> Any:
    """Returns the last observation of an episode, whose place the next one's first has taken."""
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(info, Mapping):
            return info["final_obs" if "final_obs" in info else "final_observation"][member]
        return info[member]["terminal_observation"]
    return UNKNOWN
