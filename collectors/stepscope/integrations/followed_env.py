"""Records an env that the program calls under `stepscope run`, without holding or changing it."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from stepscope import settings
from stepscope.probes.envs import env_kinds, hooks, layers, origins
from stepscope.probes.envs.hooks import Hook, followers, shortcuts, thread
from stepscope.probes.envs.probe import Probe, enclosing_source
from stepscope.probes.observations.source import Source
from stepscope.probes.process import session
from stepscope.probes.watch import MAX_RECORDED_COPIES, can_truncate, watch

_copies = itertools.count()


class _WeakEnv:
    """The env as its probe sees it. A strong reference would keep the env alive for ever.

    During a call, its `__dict__` holds the method that was hooked.
    """

    def __init__(self, env: Any) -> None:
        self._stepscope_reference = weakref.ref(env)

    @property
    def _stepscope_env(self) -> Any:
        return self._stepscope_reference()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._stepscope_env.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepscope_env, name)


class FollowedEnv:
    """The recording of one env, which begins when the program itself resets or steps it."""

    def __init__(self, env: Any) -> None:
        self._env = _WeakEnv(env)
        self._in_flight = vars(self._env)
        self._probe: Probe | None = None
        self._methods: dict[str, Callable[..., Any]] = {}
        self._routes: dict[Hook, Callable[..., Any] | None] = {}
        self._outer: Source | None = None  # of a watch that was seen to call this env
        self._shortcuts = shortcuts[id(env)] = {}
        self._wrapper: FollowedEnv | None = None  # the followed env that holds this one
        self._name: str | None = None
        self._is_decided = self._is_busy = False
        self._hides_inner_calls = True

    def call(self, hook: Hook, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method, name = hook.method.__get__(env, type(env)), hook.name
        if self._is_busy and not self._hides_inner_calls:  # as `step` calls `step_async`
            return method(*args, **kwargs)
        record = self._routes.get(hook)
        if record is None or self._wrapper is not None:
            record = self._route(hook, env)
            if record is not None and self._wrapper is None and self._hides_inner_calls:
                self._shortcuts[hook] = record, self._in_flight
        thread.is_in_call, self._is_busy = self._hides_inner_calls, True
        try:
            if record is None:
                return method(*args, **kwargs)
            self._in_flight[name] = method
            return record(*args, **kwargs)
        finally:
            thread.is_in_call = self._is_busy = False
            self._in_flight.pop(name, None)

    def _route(self, hook: Hook, env: Any) -> Callable[..., Any] | None:
        """Returns the probe's method for this call; None if it is not this env's to record."""
        if self._outer is not None and self._outer.call_start:
            return None
        if self._wrapper is not None and self._wrapper._is_hiding_a_call():
            return None  # The wrapper calls it from a thread of its own.
        if hook not in self._routes:
            with session.suppress_errors():
                is_own = hooks.is_outermost(hook, type(env))
                if is_own and not self._is_decided and hook.name not in hooks.PASSIVE_METHODS:
                    self._decide(env, hook.name)
                if self._is_decided:
                    self._routes[hook] = self._methods.get(hook.name) if is_own else None
        return self._routes.get(hook)

    def _is_hiding_a_call(self) -> bool:
        is_in_shortcut = any(hook.name in self._in_flight for hook in list(self._shortcuts))
        return self._hides_inner_calls and (self._is_busy or is_in_shortcut)

    def _decide(self, env: Any, first_call: str) -> None:
        """Gives the env a probe, unless the program has a watch of its own around or inside it."""
        hooks.keep_step(type(env))
        truncates = settings.watch_options().get("on_anomaly") == "truncate"
        outer, inner = enclosing_source(), layers.inside(env)
        # A vector env cannot truncate, so each env inside it keeps a probe that does.
        self._hides_inner_calls = not truncates or can_truncate(env)
        self._hook_innermost(env)
        if outer is not None and not (truncates and outer.members is not None):
            self._outer = outer
            for probe in self._take_over(inner):
                probe.give_way_to(outer)
            return
        self._is_decided = True
        if outer is not None and not self._hides_inner_calls:
            return
        if any(map(layers.is_watched, inner)):
            self._hides_inner_calls = False
            return
        is_copy = first_call.startswith("step") and not any(id(one) in followers for one in inner)
        if is_copy and next(_copies) >= MAX_RECORDED_COPIES:
            return
        thread.is_in_call = True  # The probe is to see the env's own methods.
        try:
            watched: Any = watch(self._env, self._stream_name(env))
        finally:
            thread.is_in_call = False
        if watched is not self._env:
            self._probe, self._methods = watched._stepscope_probe, watched._stepscope_methods
            for probe in self._take_over(inner):
                watched._stepscope_probe.take_over_from(probe)

    def _hook_innermost(self, env: Any) -> None:
        """Keeps the innermost envs hooked, unless they are in a vector env that needs none."""
        members = layers.members(env)
        is_spared = members and self._hides_inner_calls and not origins.needs_inner_results(env)
        for cls in {type(layers.chain(one)[-1]) for one in members or [env]}:
            (hooks.spare_step if is_spared else hooks.keep_step)(cls)

    def _stream_name(self, env: Any) -> str | None:
        if "name" in settings.watch_options():
            return None
        members = layers.members(env)
        is_unnamed = members and not getattr(env, "spec", None)
        return self._name or (env_kinds.default_name(members[0]) if is_unnamed else None)

    def _take_over(self, inner: list[Any]) -> list[Probe]:
        """Tells the layers beneath that they are inside this env. Returns the probes they had."""
        probes = []
        for layer in inner:
            if (follower := follower_of(layer)) is not None:
                follower._wrapper = self
                follower._shortcuts.clear()
                probes += [] if follower._probe is None else [follower._probe]
            if self._hides_inner_calls and len(layers.chain(layer)) > 1:
                hooks.spare_step(type(layer))
        return probes

    def rename(self, name: str) -> None:
        """Names the env's stream from now on, unless the launcher was given a name."""
        self._name, probe = name, self._probe
        if probe and probe.options.name != name and "name" not in settings.watch_options():
            probe.take_over_from(probe)
            probe.configure(dataclasses.replace(probe.options, name=name))


def _forget(key: int) -> None:
    shortcuts.pop(key, None)
    followers.pop(key, None)


def follower_of(env: Any) -> FollowedEnv | None:
    """Returns the env's follower, which lives as long as the env; None if it can have none."""
    key = id(env)
    if key not in followers:
        try:
            weakref.finalize(env, _forget, key).atexit = False
        except TypeError:  # a class with `__slots__`
            return None
        followers[key] = FollowedEnv(env)
    found = followers[key]
    return found if isinstance(found, FollowedEnv) else None
