"""From the paths that a user names to runs in the store."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from stepscope.errors import StepscopeError, UsageError
from stepscope.store import catalog, layout, locations
from stepscope.store.layout import PathLike
from stepscope_app.runs.importing import belonging, clip_files, clips, console, formats
from stepscope_app.runs.importing.assembly import assemble
from stepscope_app.runs.importing.source import Source
from stepscope_app.runs.importing.survey import Survey, survey

MOST_FILES = 2_000_000
# Any text can pass for a console log, so in a folder only files that are named like one do.
_LOG_SUFFIXES = ("", ".log", ".txt", ".out", ".err", ".stdout", ".stderr")
# Names that frameworks give to the files of every run.
_USUAL_NAMES = ("progress", "monitor", "result", "events", "log", "debug", "stdout", "stderr")

Progress = Callable[[str, float], None]


class Outcome(NamedTuple):
    runs: list[tuple[Path, bool]]  # each with whether it is new
    left_out: list[str]  # files in the folders that are of no known format


def import_paths(
    paths: Sequence[PathLike],
    store: PathLike | None = None,
    name: str | None = None,
    one_run: bool = False,
    progress: Progress = lambda task, share: None,
) -> Outcome:
    _check(paths, store, name)
    root, written = Path(locations.location(store)), []
    try:
        surveys, left_out = _survey_all([Path(path).expanduser() for path in paths], progress)
        runs = []
        for group in [surveys] if one_run else belonging.runs_among(surveys):
            run = root / _run_id(group, progress)
            runs.append((run, not run.exists()))
            if not run.exists():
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


def _survey_all(paths: list[Path], progress: Progress) -> tuple[list[Survey], list[str]]:
    files = dict(_files(paths))
    if not files:
        raise StepscopeError(f"There is no file in {paths[0]}. {formats.known_formats()}")
    common = Path(os.path.commonpath([path.parent for path in files]))
    surveys, left_out = [], []
    for path, is_named in files.items():
        source = Source(path, path.relative_to(common).as_posix())
        source.report = _reporter(progress, f"Reading {source.name}")
        found = _survey(source, is_named, is_alone=len(files) == 1)
        if found is not None and found.has_content:
            surveys.append(found)
        elif is_named:
            raise source.error(_why_not(source, found))
        else:
            left_out.append(source.name)
    # A plot beside the logs would otherwise be a run of its own.
    strays = set(clip_files.clips_among([one.source for one in surveys if one.format is clips])[1])
    if any(one.format is not clips for one in surveys):
        surveys = [one for one in surveys if one.source not in strays]
        left_out += sorted(source.name for source in strays)
    if not surveys:
        raise StepscopeError(f"No file in {paths[0]} can be imported. {formats.known_formats()}")
    return surveys, left_out


def _files(paths: list[Path]) -> Iterator[tuple[Path, bool]]:
    """Each with whether the user named it."""
    count = 0
    for path in (Path(os.path.abspath(path)) for path in paths):
        if not path.is_dir():
            path.stat()
            if not path.is_file():
                raise StepscopeError(f"{path} is no plain file. Save its content to one first.")
            yield path, True
        elif catalog.is_run(path):
            raise StepscopeError(f"{path} is a stepscope run already: stepscope diagnose {path}")
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(
                one for one in folders if one[0] != "." and not catalog.is_run(Path(folder, one))
            )
            if (count := count + len(names)) > MOST_FILES:
                raise StepscopeError(f"{path} has over {MOST_FILES:,} files. Name a part of it.")
            files = (Path(folder, one) for one in sorted(names) if one[0] != ".")
            yield from ((file, False) for file in files if file.is_file())


def _survey(source: Source, is_named: bool, is_alone: bool) -> Survey | None:
    if is_named or source.is_text:
        source.check_size()
    try:
        format = formats.format_of(source)
    except StepscopeError:  # A line that is too long, in a file that may be anything.
        if is_named:
            raise
        return None
    is_like_a_log = source.path.suffix.lower() in _LOG_SUFFIXES or source.path.suffix[-1].isdigit()
    if format is None or (format is console and not (is_named or is_like_a_log)):
        return None
    source.check_size()
    return survey(source, format, is_alone)


def _why_not(source: Source, found: Survey | None) -> str:
    if not source.size:
        return "it is empty. Check that the program wrote to it."
    if found is None or found.format is console:
        return f"its format is unknown. {formats.known_formats()}"
    if found.first_skipped is None:
        return "it has no rows yet. Import it when the program has logged some."
    line, reason = found.first_skipped
    return f"none of its rows can be read. Look at line {line:,}: {reason}."


def _reporter(progress: Progress, task: str) -> Callable[[float], None]:
    return lambda share: progress(task, share)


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
        source.report = _reporter(progress, f"Importing {source.name}")


def _folder_of(group: list[Survey]) -> Path:
    return Path(os.path.commonpath([one.source.path.parent for one in group]))


def _default_name(group: list[Survey]) -> str:
    path = group[0].source.path
    is_usual = any(
        part in _USUAL_NAMES for part in path.name.lower().split(".")[:2] if part != "log"
    )
    return path.stem if len(group) == 1 and not is_usual else _folder_of(group).name or path.stem
