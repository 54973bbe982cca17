"""`stepscope.watch`: picks the probe for an env."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stepscope import settings
from stepscope.errors import UsageError, warn_once
from stepscope.probes.envs import env_kinds
from stepscope.probes.envs.agents import AgentsProbe
from stepscope.probes.envs.anomalies import ACTIONS, Reaction
from stepscope.probes.envs.fast_path import quick_calls
from stepscope.probes.envs.probe import Probe
from stepscope.probes.envs.proxy import Watched, make_proxy
from stepscope.probes.envs.single import SingleProbe
from stepscope.probes.envs.vector import VectorProbe
from stepscope.probes.observations.source import Options
from stepscope.probes.process import session

Env = TypeVar("Env")

# Planners copy an env for every rollout, and each recorded copy costs files.
MAX_RECORDED_COPIES = 64
_copies = itertools.count()


def watch(
    env: Env,
    name: str | None = None,
    *,
    on_anomaly: Reaction | None = None,
    frame_envs: int = Options.frame_envs,
    copy_gpu: bool = False,
) -> Env:
    """Record an env, and start a run if none is active. Use what this returns in its place.

    `name` names the stream, and defaults to the env's id. `on_anomaly` is a callable, "warn",
    "raise" or "truncate". `frame_envs` is how many envs of a vector env have their frames
    checked. `copy_gpu` allows GPU tensors to be copied to the host, so that they can be checked.
    """
    _check_env(env)
    check_options(name, on_anomaly)
    if not isinstance(frame_envs, int) or frame_envs < 0:
        raise UsageError(f"frame_envs is a number of envs, not {frame_envs!r}. Pass 0 or more.")
    if on_anomaly == "truncate" and env_kinds.vector_size(env) is not None:
        raise UsageError(
            "A vector env cannot be told to truncate one of its envs. Watch each env inside it"
            " with on_anomaly='truncate' instead."
        )
    if on_anomaly == "truncate" and env_kinds.parallel_agents(env):
        raise UsageError("A multi-agent env cannot be truncated. Pass a callable that resets it.")
    if settings.flag(settings.DISABLE):
        return env
    session.ensure_run()
    with session.suppress_errors():
        if isinstance(env, Watched):
            probe = env._stepscope_probe
            before = probe.options
            options = Options(
                name or before.name, copy_gpu, frame_envs, on_anomaly or before.on_anomaly
            )
            if options != before:
                probe.configure(options)
            return env
        options = Options(name or env_kinds.default_name(env), copy_gpu, frame_envs, on_anomaly)
        return cast(Env, _proxy(env, options))
    return env


def check_options(name: object, on_anomaly: object) -> None:
    if name is not None and not isinstance(name, str):
        raise UsageError(f"A stream's name is text, not {type(name).__name__}. Pass name='train'.")
    if not (on_anomaly is None or callable(on_anomaly) or on_anomaly in ACTIONS):
        raise UsageError(
            f"on_anomaly={on_anomaly!r} is unknown. Pass a callable, 'warn', 'raise' or 'truncate'."
        )


def rewatch(env: Any, options: dict[str, Any]) -> Any:
    """Unpickles a watched env. Saved pickles name this function, so it must keep its place."""
    return env if settings.flag(settings.DISABLE) else _proxy(env, Options(**options))


def travelling_options(options: Options) -> dict[str, Any]:
    """An env that could be pickled stays so, even when `on_anomaly` is a lambda."""
    import pickle

    try:
        pickle.dumps(options.on_anomaly)
    except Exception:
        warn_once("pickle", "on_anomaly cannot be pickled, so copies of the env warn instead.")
        options = dataclasses.replace(options, on_anomaly="warn")
    return dict(vars(options))


def watch_copy(env: Any, options: Options) -> Any:
    return _proxy(env, options) if next(_copies) < MAX_RECORDED_COPIES else env


def _check_env(env: object) -> None:
    if isinstance(env, type):
        raise UsageError(f"{env.__name__} is a class. Pass an instance: watch({env.__name__}()).")
    missing = [name for name in ("reset", "step") if not callable(getattr(env, name, None))]
    if missing:
        remedy = (
            f"Make it first: watch(gymnasium.make({env!r}))."
            if isinstance(env, str)
            else "Pass an env, or use stepscope.stream() for a loop that has none."
        )
        methods = " or ".join(f"{name}()" for name in missing)
        raise UsageError(f"Cannot watch this {type(env).__name__}: it has no {methods}. {remedy}")


def _probe_for(env: Any, options: Options) -> Probe:
    size, agents = env_kinds.vector_size(env), env_kinds.parallel_agents(env)
    if size is not None:
        return VectorProbe(env, options, size)
    return AgentsProbe(env, options, agents) if agents else SingleProbe(env, options)


def _proxy(env: Any, options: Options) -> Any:
    probe = _probe_for(env, options)
    methods: dict[str, Callable[..., Any]] = {
        name: getattr(probe, name)
        for name in probe.intercepted
        if callable(getattr(env, name, None))
    }
    if isinstance(probe, SingleProbe):
        methods.update(quick_calls(probe))
        if not _takes_only_action(env.step):
            methods["step"] = _with_any_arguments(methods["step"], probe.step_with_any_arguments)
    return make_proxy(probe, methods)


def _with_any_arguments(quick: Callable[[Any], Any], general: Callable[..., Any]) -> Any:
    def step(*args: Any, **kwargs: Any) -> Any:
        return quick(args[0]) if len(args) == 1 and not kwargs else general(*args, **kwargs)

    return step


def _takes_only_action(step: Callable[..., Any]) -> bool:
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        return False
    return [(one.name, one.default) for one in parameters] == [("action", inspect.Parameter.empty)]
