"""The catalogue of known errors: the one that comes with stepscope, and the user's own."""

from __future__ import annotations

import functools
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepscope import settings
from stepscope.errors import StepscopeError
from stepscope_app.findings.common.model import SEVERITIES, WARNING

FILE_NAME = "known-errors.toml"
HELP = "docs/hangs-and-deaths.md"
_CHOICES = {"severity": SEVERITIES, "grade": ("confirmed", "reported", "unresolved")}
_FIELDS: dict[str, type] = {
    **dict.fromkeys(("pattern", "cause", "advice", "severity", "grade", "source"), str),
    **dict.fromkeys(("is_echo", "names_openmp"), bool),
}


@dataclass(frozen=True)
class KnownError:
    id: str
    pattern: re.Pattern[str]
    cause: str
    advice: str = ""
    severity: str = WARNING
    grade: str = "reported"
    source: str = ""
    is_echo: bool = False  # of another process's failure, which has a finding of its own
    names_openmp: bool = False


class Catalogue:
    def __init__(self, entries: list[KnownError]) -> None:
        self.entries = entries

    def match(self, text: str) -> KnownError | None:
        return next((entry for entry in self.entries if entry.pattern.search(text)), None)


def load_catalogue(store: Path) -> Catalogue:
    """Loads the known errors. The user's come first, so they can replace the built-in ones."""
    named = map(Path, filter(None, os.environ.get(settings.KNOWN_ERRORS, "").split(os.pathsep)))
    in_store = [store / FILE_NAME] if (store / FILE_NAME).is_file() else []
    paths = [*named, *in_store, Path(__file__).with_name(FILE_NAME)]
    return _load(tuple((path, path.stat().st_mtime_ns if path.exists() else 0) for path in paths))


@functools.lru_cache(maxsize=8)
def _load(files: tuple[tuple[Path, int], ...]) -> Catalogue:
    return Catalogue([entry for path, _ in files for entry in _read(path)])


def _read(path: Path) -> list[KnownError]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StepscopeError(
            f"Cannot read the known errors in {path}: {error}. Mend or remove the file."
        ) from None
    return [_entry(path, name, table) for name, table in tables.items()]


def _entry(path: Path, name: str, table: object) -> KnownError:
    try:
        fields = _validated(table)
        return KnownError(**{**fields, "id": name, "pattern": re.compile(fields["pattern"])})
    except (ValueError, re.error) as error:
        raise StepscopeError(
            f"The known error [{name}] in {path} is wrong: {error}. See {HELP}."
        ) from None


def _validated(table: object) -> dict[str, Any]:
    if not isinstance(table, dict) or not {"pattern", "cause"} <= table.keys():
        raise ValueError("it needs a pattern and a cause")
    for field, value in table.items():
        if field not in _FIELDS:
            raise ValueError(f"it has no field {field!r}")
        if not isinstance(value, _FIELDS[field]):
            raise ValueError(f"{field} must be {'text' if _FIELDS[field] is str else 'a boolean'}")
        if field in _CHOICES and value not in _CHOICES[field]:
            raise ValueError(f"{field} must be one of {', '.join(_CHOICES[field])}")
    return table
