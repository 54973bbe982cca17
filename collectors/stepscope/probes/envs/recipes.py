"""What it takes to build an env again: its id, arguments and wrappers, and its random state."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stepscope import redaction
from stepscope.interruptions import tolerating
from stepscope.probes.envs import layers, origins
from stepscope.probes.observations import arrays
from stepscope.store import tape

LOST = object()  # stands for a value that cannot be stored
MAX_VALUE_BYTES = 20_000
GYMNASIUM_WRAPPERS = "gymnasium.wrappers."


class Member(NamedTuple):
    """An innermost env, with the wrappers that may change what it is given or shows."""

    innermost: Any
    wrappers: list[Any]  # outermost first

    @property
    def spec(self) -> Any:
        spec = layers.own(self.innermost, "spec")
        return spec if isinstance(getattr(spec, "id", None), str) else None

    def hooked_calls(self, is_in_vector: bool) -> tuple[str, ...]:
        """Returns the calls of the innermost env that cannot be told from the outermost's."""
        if self.wrappers and self.spec is not None:
            return "reset", "step"
        return ("reset",) if is_in_vector else ()


def members_of(env: Any, is_vector: bool) -> list[Member]:
    """Returns the innermost envs that are in this process."""
    found = origins.innermost_envs(env, is_vector, origins.TRANSPARENT)
    members = [Member(*one) for one in found]
    is_remote = any(layers.own(one.innermost, "_stepscope_is_remote") for one in members)
    return [] if is_remote else members


def describe(env: Any, members: list[Member]) -> dict[str, Any]:
    """Returns the distinct `recipes`, and the index of each member's."""
    if not members:  # The envs are in workers, and only `make_vec` says what they are.
        *around, innermost = layers.chain(env)
        members = [Member(innermost, [one for one in around if not layers.is_stand_in(one)])]
    recipes = list(map(_recipe, members))
    distinct = [one for index, one in enumerate(recipes) if one not in recipes[:index]]
    return {"recipes": distinct, "members": [distinct.index(one) for one in recipes]}


def storable(value: Any, is_trusted: bool = False) -> Any:
    """Returns a value as JSON data, or LOST if it is code, is large or holds a secret."""
    try:
        if getattr(value, "nbytes", 0) <= MAX_VALUE_BYTES:
            plain = tape.to_plain(value)
            if is_trusted or isinstance(value, int):
                return plain
            is_secret = redaction.HIDDEN in repr(redaction.plain_config(value))
            return LOST if is_secret or len(repr(plain)) > MAX_VALUE_BYTES else plain
    except (TypeError, RecursionError):
        pass
    return LOST


def reference_to(env: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(env)
    except TypeError:  # a class with `__slots__`
        return lambda: None


def random_state(env: Any) -> tuple[Any, bytes]:
    """Returns the state of the env's generator, or None, and that of an emulator's own."""
    state, emulator = None, b""
    with tolerating(Exception):
        # Gymnasium makes the generator on first use, from the system's entropy.
        has_one = isinstance(getattr(env.__class__, "np_random", None), property)
        generator = env.np_random if has_one else layers.own(env, "np_random")
        state = generator.bit_generator.state
    with tolerating(Exception):
        if (ale := layers.own(env, "ale")) is not None:
            emulator = zlib.compress(ale.cloneState(include_rng=True).serialize(), 1)
    return state, emulator


def restore_random_state(env: Any, state: Any, emulator: bytes) -> None:
    if state is not None:
        kinds = {one.__name__: one for one in np.random.BitGenerator.__subclasses__()}
        bits = kinds[state["bit_generator"]]()
        bits.state = state
        env.np_random = np.random.Generator(bits)
    if emulator:
        env.ale.restoreState(type(env.ale.cloneState())(zlib.decompress(emulator)))


def check_of(result: Any) -> int:
    """Returns 16 bits of the hash of the numbers in a call's observation."""
    observation, total = result[0] if type(result) is tuple and result else result, 0
    for _, part in (
        [("", observation)] if type(observation) is np.ndarray else arrays.leaves(observation)
    ):
        if type(part) is np.ndarray and part.dtype.kind in "biuf":
            total += arrays.hash_of(np.ascontiguousarray(part))
        elif isinstance(part, (int, float, np.number)):
            total += arrays.hash_of(repr(float(part)).encode())
    return total & 0xFFFF


def _recipe(member: Member) -> dict[str, Any]:
    spec = member.spec
    entry_point = getattr(spec, "entry_point", None)
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    wrappers = [
        _wrapper(one.__class__.__name__, one.__class__.__module__, layers.own(one, "_saved_kwargs"))
        for one in reversed(member.wrappers)
    ]
    if layers.own(member.innermost, "_stepscope_is_remote"):  # Only its spec tells of its wrappers.
        remote = getattr(spec, "additional_wrappers", ())
        wrappers[:0] = [_wrapper(one.name, one.entry_point, one.kwargs) for one in remote]
    return {
        "id": spec and spec.id,
        "package": str(module).partition(":")[0].partition(".")[0],
        "kwargs": _arguments(getattr(spec, "kwargs", None) or {}),
        "wrappers": wrappers,
    }


def _wrapper(name: str, module: str, kwargs: Any) -> dict[str, Any]:
    """Returns a wrapper's name and, if it is Gymnasium's own, its arguments."""
    is_gymnasiums = module.startswith(GYMNASIUM_WRAPPERS) and ".vector" not in module
    return {"name": name, "kwargs": _arguments(kwargs) if is_gymnasiums else None}


def _arguments(kwargs: Any) -> Any:
    plain = storable(kwargs) if isinstance(kwargs, dict) else LOST
    return None if plain is LOST else plain
