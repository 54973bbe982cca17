"""The catalogue of known errors: the one that comes with stepscope, and the user's own."""

from __future__ import annotations

import functools
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from stepscope import settings
from stepscope.errors import StepscopeError
from stepscope_app.findings.model import SEVERITIES, WARNING

FILE_NAME = "known-errors.toml"
GRADES = ("confirmed", "reported", "unresolved")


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
    """The user's entries come first, so they can replace the built-in ones."""
    named = [
        Path(path) for path in os.environ.get(settings.KNOWN_ERRORS, "").split(os.pathsep) if path
    ]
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
        if not isinstance(table, dict) or not {"pattern", "cause"} <= table.keys():
            raise ValueError("it needs a pattern and a cause")
        entry = KnownError(**{**table, "id": name, "pattern": re.compile(table["pattern"])})
        if entry.severity not in SEVERITIES or entry.grade not in GRADES:
            raise ValueError(f"severity is one of {SEVERITIES}, and grade one of {GRADES}")
    except (TypeError, ValueError, re.error) as error:
        raise StepscopeError(
            f"The known error [{name}] in {path} is wrong: {error}. See docs/findings.md."
        ) from None
    return entry
