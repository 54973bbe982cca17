"""Hooks the methods of env classes, to record the outermost call of a thread, or an inner one.

The program keeps its own objects: no env is replaced or given an attribute, so types, copies
and pickles are as they would be unrecorded.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol

from stepscope import system
from stepscope.probes.envs.layers import ignore, listeners
from stepscope.probes.process import session

METHODS = (
    "reset", "step", "render", "close", "reset_async", "reset_wait", "step_async", "step_wait",
)  # fmt: skip
# These alone do not show that the program uses an env.
PASSIVE_METHODS = ("render", "close")
_REHOOK = "_hook_unpickled_method"


class Follower(Protocol):
    """Takes the calls that the program makes to one env."""

    def call(self, hook: Hook, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Thread(threading.local):
    is_in_call = False  # of a followed env, so that further calls are those of its inner layers


class _Dispatch:
    """How a hook is looked up and called. Within an env's call, it gives the method itself."""

    method: Any
    name: str
    route: Callable[..., Any]

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is None or (thread.is_in_call and id(env) not in listeners):
            return self.method.__get__(env, owner)
        return MethodType(self, env)

    def __call__(self, env: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.route(env, args, kwargs)


# Takes a method's name, what makes the call, and its arguments. It returns the call's result.
Tap = Callable[[str, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
_taps: dict[int, tuple[Tap, ...]] = {}  # by the id of the env
followers: dict[int, Follower] = {}  # by the id of the env, which may be unhashable
make_follower: Callable[[Any], Follower | None] | None = None  # set by `autowatch.install`
# By the id of an env and a hook: the probe's method, and the dict that holds the env's meanwhile.
# The accelerator takes such a call past the follower.
shortcuts: dict[int, dict[Hook, tuple[Callable[..., Any], dict[str, Any]]]] = {}
_hooked: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()

if not TYPE_CHECKING and system.TAKES_ACCELERATOR:
    with contextlib.suppress(ImportError, AttributeError):  # It is not built, or stale.
        _native = importlib.import_module("stepscope.probes.envs._accelerator")
        _Dispatch, _Thread = _native.hook_classes(FunctionType, listeners, shortcuts)
thread = _Thread()

if hasattr(os, "register_at_fork"):  # An env may start its workers within a call.
    os.register_at_fork(after_in_child=lambda: setattr(thread, "is_in_call", False))


class Hook(_Dispatch):
    """Stands in a class for one of its methods."""

    def __init__(self, method: Any, name: str, base: type) -> None:
        functools.update_wrapper(self, method)
        self.method, self.name, self.base = method, name, base
        self.is_needed = False  # The program itself calls it on some env.

    def __getattr__(self, name: str) -> Any:
        """Gives the method's `__code__` and the like, by which tools take the hook for it."""
        if name == "method":
            raise AttributeError(name)
        return getattr(self.method, name)

    def route(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes a call through the env's taps, and on to its follower or its method."""
        call: Callable[[], Any] = functools.partial(self._call, env, args, kwargs)
        for one in _taps.get(id(env), ()):
            call = functools.partial(one, self.name, call, args, kwargs)
        return call()

    def _call(self, env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if make_follower is not None and not thread.is_in_call:
            follower = followers.get(id(env)) or self._begin_to_follow(env)
            if follower is not None:
                return follower.call(self, env, args, kwargs)
        result = self.method.__get__(env, type(env))(*args, **kwargs)
        if (listener := listeners.get(id(env))) is not None:
            listener(self.name, result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle saves a script's classes by value. They must load without stepscope."""
        return _Rehook(self.base), ((self.method, self.name),)

    def _begin_to_follow(self, env: Any) -> Follower | None:
        methods = _hooked.get(type(env))
        if methods is None and isinstance(env, self.base):  # Its own `__init_subclass__` hid it.
            methods = _hooked.get(self.base)
        if methods is None or make_follower is None or self.name in PASSIVE_METHODS:
            return None
        with session.suppress_errors():
            hook_class(type(env), self.base, methods)  # The program may have replaced some.
            return make_follower(env)
        return None


class _Rehook:
    """Unpickles as the function that hooks a method again, or where there is none, returns it."""

    def __init__(self, base: type) -> None:
        self._base = base

    def __call__(self) -> None:
        """Pickle requires a callable."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._base, _REHOOK, operator.itemgetter(0))


def tap(env: Any, methods: tuple[str, ...], around: Tap) -> bool:
    """Has some calls of an inner env pass through `around`. Returns whether they can be."""
    try:
        weakref.finalize(env, untap, id(env), around).atexit = False
    except TypeError:  # a class with `__slots__`
        return False
    reset = _found(type(env), "reset")
    hook_class(type(env), reset.base if isinstance(reset, Hook) else object, methods)
    if "step" in methods:
        keep_step(type(env))
    _taps[id(env)] = (*_taps.get(id(env), ()), around)
    listeners.setdefault(id(env), ignore)  # Only the calls of envs with a listener are routed.
    return all(isinstance(_found(type(env), name), Hook) for name in methods)


def untap(key: int, around: Tap) -> None:
    others = tuple(one for one in _taps.pop(key, ()) if one != around)
    if others:
        _taps[key] = others
    elif listeners.get(key) is ignore:
        del listeners[key]


def hook_family(base: Any, more_methods: tuple[str, ...] = ()) -> None:
    """Hooks a class and its subclasses, also those that are defined later."""
    methods = (*METHODS, *more_methods)
    theirs = vars(base).get("__init_subclass__")

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if theirs is None:
            super(base, cls).__init_subclass__(**kwargs)
        else:
            theirs.__get__(None, cls)(**kwargs)
        with session.suppress_errors():
            hook_class(cls, base, methods)

    base.__init_subclass__ = classmethod(init_subclass)
    setattr(base, _REHOOK, staticmethod(lambda saved: Hook(saved[0], saved[1], base)))
    family = [base]
    for cls in family:
        hook_class(cls, base, methods)
        family += type.__subclasses__(cls)


def hook_class(cls: type, base: type, methods: tuple[str, ...] = METHODS) -> None:
    """Hooks each method where the class gets it from, which may be a mixin."""
    _hooked[cls] = tuple(dict.fromkeys((*_hooked.get(cls, ()), *methods)))
    for name in methods:
        method = _found(cls, name)
        is_method = callable(method) and hasattr(method, "__get__")
        if is_method and not isinstance(method, (Hook, staticmethod)):
            with contextlib.suppress(TypeError, AttributeError):  # a class that is written in C
                setattr(_owner(cls, name), name, Hook(method, name, base))


def keep_step(cls: type) -> None:
    """Hooks `step` for good, in a class of which the program itself uses an env."""
    if isinstance(reset := _found(cls, "reset"), Hook):
        hook_class(cls, reset.base, ("step",))
    if isinstance(step := _found(cls, "step"), Hook):
        step.is_needed = True


def spare_step(cls: type) -> None:
    """Unhooks `step` in the class of an inner layer, where it only costs time.

    Its `reset` stays hooked, and tells when the program uses such a layer itself.
    """
    if isinstance(_found(cls, "reset"), Hook):
        for owner in cls.__mro__:  # It may reach the others by `super()`.
            step = vars(owner).get("step")
            if isinstance(step, Hook) and not step.is_needed:
                setattr(owner, step.name, step.method)


def is_outermost(hook: Hook, cls: type) -> bool:
    """Whether the hook is the class's own method, and not one that it reaches by `super()`."""
    found = _found(cls, hook.name)
    return (found.method if isinstance(found, Hook) else found) is hook.method


def _found(cls: type, name: str) -> Any:
    owner = _owner(cls, name)
    return None if owner is None else vars(owner)[name]


def _owner(cls: type, name: str) -> type | None:
    return next((ancestor for ancestor in cls.__mro__ if name in vars(ancestor)), None)
