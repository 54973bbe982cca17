"""Tells a framework from its column names, and finds the columns that have a meaning."""

from __future__ import annotations

import functools
import math
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

# Ray Tune puts this before each name in its TensorBoard files.
TUNE_PREFIX = "ray/tune/"
# Plain words that any table may have. By themselves they name no framework.
_COMMON = frozenset({"time", "iteration", "epoch", "timestamp", "fps"})


@dataclass(frozen=True, eq=False)
class Framework:
    name: str
    roles: dict[str, tuple[str, ...]]
    parts: dict[str, tuple[str, ...]]
    has_averaged_parts: bool

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*self.roles.values(), *self.parts.values())

    def column(self, role: str, names: Iterable[str]) -> str | None:
        """The file's own name for it."""
        return _spelt(self.roles.get(role, ()), tuple(names))

    def meanings(self, values: Mapping[str, float]) -> dict[str, float]:
        """The finite value of each role that the row has."""
        found = _meanings(self, tuple(values), False)
        return {role: values[name] for role, name in found if math.isfinite(values[name])}

    def seconds_of_parts(self, values: Mapping[str, float]) -> dict[str, float]:
        return {
            part: values[name] / (1000 if plain(name).endswith("_ms") else 1)
            for part, name in _meanings(self, tuple(values), True)
            if 0 <= values[name] < math.inf
        }


def plain(name: str) -> str:
    """Some loggers put a digit before a name, to order the columns."""
    return name.strip().lower().removeprefix(TUNE_PREFIX).lstrip("0123456789").replace(" ", "_")


def identify(names: Iterable[str]) -> Framework | None:
    return _identify(tuple(names))


def framework_names() -> list[str]:
    return [framework.name for framework in _frameworks()]


@functools.lru_cache(maxsize=256)
def _identify(names: tuple[str, ...]) -> Framework | None:
    present = set(map(plain, names))
    best = max(_frameworks(), key=lambda framework: len(framework.columns & present))
    shared = best.columns & present
    is_telling = len(shared) > 1 or any("/" in name for name in shared)
    return best if is_telling and shared - _COMMON else None


@functools.lru_cache(maxsize=256)
def _meanings(
    framework: Framework, names: tuple[str, ...], of_parts: bool
) -> list[tuple[str, str]]:
    wanted = framework.parts if of_parts else framework.roles
    found = ((role, _spelt(spellings, names)) for role, spellings in wanted.items())
    return [(role, name) for role, name in found if name is not None]


@functools.lru_cache(maxsize=1024)
def _spelt(spellings: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    by_plain = {plain(name): name for name in names}
    return next((by_plain[one] for one in spellings if one in by_plain), None)


@functools.cache
def _frameworks() -> list[Framework]:
    def spellings(table: dict[str, list[str]]) -> dict[str, tuple[str, ...]]:
        return {role: tuple(map(plain, names)) for role, names in table.items()}

    found = []
    for name, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items():
        parts, is_averaged = table.pop("parts", {}), table.pop("has_averaged_parts", False)
        found.append(Framework(name, spellings(table), spellings(parts), is_averaged))
    return found
