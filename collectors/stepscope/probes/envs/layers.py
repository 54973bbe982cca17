"""Finds what an env wraps: the layers beneath its wrappers, and the envs of a vector env."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stepscope.interruptions import tolerating

_MAX_DEPTH = 100

# By the id of an innermost env: what the launcher's hooks tell the name and result of its calls.
listeners: dict[int, Callable[[str, Any], None]] = {}


def ignore(method: str, result: Any) -> None:
    """The listener of an env whose calls must only be routed."""


def is_watched(env: Any) -> bool:
    return own(env, "_stepscope_probe") is not None


def is_stand_in(env: Any) -> bool:
    """Whether it is stepscope's own layer, and no wrapper of the program's."""
    return own(env, "_stepscope_env") is not None


def chain(env: Any) -> list[Any]:
    """Returns the env and what it wraps, outermost first. A watch is a layer too."""
    found = [env]
    for _ in range(_MAX_DEPTH):
        candidates = (own(found[-1], name) for name in ("_stepscope_env", "env", "venv", "_env"))
        inner = next(filter(_is_env, candidates), None)
        if inner is None:
            break
        found.append(inner)
    return found


def members(env: Any) -> list[Any]:
    """Returns the envs that a vector env steps in this process; none for any other env."""
    envs = own(chain(env)[-1], "envs")
    return list(envs) if isinstance(envs, (list, tuple)) and all(map(_is_env, envs)) else []


def inside(env: Any) -> list[Any]:
    """Returns every layer beneath this one, those of a vector env's members included."""
    return [*chain(env)[1:], *(layer for member in members(env) for layer in chain(member))]


def _is_env(value: Any) -> bool:
    return hasattr(type(value), "step")


def own(env: Any, name: str) -> Any:
    """Returns an attribute of this very layer, or None. A wrapper's `__getattr__` may warn."""
    with tolerating(Exception):
        return object.__getattribute__(env, name)
    return None
