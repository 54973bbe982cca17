"""From the paths that a user names to runs in the store."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from stepscope.errors import StepscopeError, UsageError
from stepscope.remote import locations
from stepscope.store import layout
from stepscope.store.layout import PathLike
from stepscope_app.importing import belonging
from stepscope_app.importing.assembly import assemble
from stepscope_app.importing.discovery import survey_all
from stepscope_app.importing.progress import Progress, ProgressLine
from stepscope_app.importing.survey import Survey

# Names that frameworks give to the files of every run.
_USUAL_NAMES = ("progress", "monitor", "result", "events", "log", "debug", "stdout", "stderr")


class Outcome(NamedTuple):
    runs: list[tuple[Path, bool]]  # each with whether it is new
    left_out: list[str]  # files in the folders that are of no known format


def import_paths(
    paths: Sequence[PathLike],
    store: PathLike | None = None,
    name: str | None = None,
    one_run: bool = False,
) -> Outcome:
    _check(paths, store, name)
    with ProgressLine() as progress:
        return _import(paths, store, name, one_run, progress)


def _import(
    paths: Sequence[PathLike],
    store: PathLike | None,
    name: str | None,
    one_run: bool,
    progress: Progress,
) -> Outcome:
    root, written = Path(locations.location(store)), []
    try:
        surveys, left_out = survey_all([Path(path).expanduser() for path in paths], progress)
        runs = []
        for group in [surveys] if one_run else belonging.runs_among(surveys):
            run = root / _run_id(group, progress)
            is_new = not run.exists()
            runs.append((run, is_new))
            if is_new:
                _shorten_names(group, progress)
                assemble(run, name or _default_name(group), group)
                written.append(run)
            elif name is not None:
                manifest = {**layout.read_manifest(run), "name": name}
                layout.write_json(run / layout.MANIFEST_FILE, manifest)
    except BaseException as error:
        for run in written:
            shutil.rmtree(run, ignore_errors=True)
        if isinstance(error, OSError):
            raise StepscopeError(
                f"Cannot import: {error.strerror} ({error.filename or root}). Check the path, its"
                " permissions and the disk space."
            ) from None
        raise
    return Outcome(runs, left_out)


def _check(paths: Sequence[PathLike], store: PathLike | None, name: str | None) -> None:
    if not paths or not all(isinstance(path, str | os.PathLike) and str(path) for path in paths):
        raise UsageError(
            f"Cannot import {paths!r}. Pass paths of files or folders, each by itself."
        )
    if name is not None and not isinstance(name, str):
        raise UsageError(f"A run's name is text, not {type(name).__name__}. Pass name='...'.")
    if locations.is_url(locations.location(store)):
        raise StepscopeError(
            "Runs are imported into a folder, and the store is a URL. Name a folder with --store,"
            " and copy the run from there."
        )


def _run_id(group: list[Survey], progress: Progress) -> str:
    """From the content alone, so that the same files give the same run wherever they lie."""
    digests = []
    for number, one in enumerate(group):
        digest = xxh3_64()
        with open(one.source.path, "rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
                progress("Looking for an earlier import", number / len(group))
        digests.append(digest.digest())
    return f"import-{xxh3_64_hexdigest(b''.join(sorted(digests)))[:12]}"


def _shorten_names(group: list[Survey], progress: Progress) -> None:
    folder = _folder_of(group)
    for source in (one.source for one in group):
        source.name = source.path.relative_to(folder).as_posix()
        source.report = functools.partial(progress, f"Importing {source.name}")


def _folder_of(group: list[Survey]) -> Path:
    return Path(os.path.commonpath([one.source.path.parent for one in group]))


def _default_name(group: list[Survey]) -> str:
    path = group[0].source.path
    is_usual = any(
        part in _USUAL_NAMES for part in path.name.lower().split(".")[:2] if part != "log"
    )
    return path.stem if len(group) == 1 and not is_usual else _folder_of(group).name or path.stem
