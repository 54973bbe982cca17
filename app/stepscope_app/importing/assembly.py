"""Makes one run of the files that belong together. It appears in the store whole, or not at all."""

from __future__ import annotations

import math
import os
import shutil
import time
from pathlib import Path

import stepscope
from stepscope import words
from stepscope.store import layout, schema
from stepscope.store.layout import Json
from stepscope_app.importing.common.clock import Clock
from stepscope_app.importing.common.frameworks import TUNE_PREFIX
from stepscope_app.importing.common.writer import RunWriter
from stepscope_app.importing.readers.video import clips
from stepscope_app.importing.survey import Survey
from stepscope_app.importing.transcript import Shared, Transcript


def assemble(run: Path, name: str, surveys: list[Survey]) -> None:
    layout.create_store(run.parent)
    partial = run.with_name(f".{run.name}.{os.urandom(4).hex()}.tmp")
    try:
        description = _write(RunWriter(partial), surveys)
        manifest = {"format": schema.FORMAT_VERSION, "id": run.name, "created": time.time()}
        manifest |= {"name": name, "stepscope": stepscope.__version__, "imported": description}
        layout.write_json(partial / layout.MANIFEST_FILE, manifest)
        if not run.exists():  # Else another import of the same files was quicker.
            partial.rename(run)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(writer: RunWriter, surveys: list[Survey]) -> Json:
    """Gives the manifest's `imported`."""
    videos = [one.source for one in surveys if one.format is clips]
    logs = [one for one in surveys if one.format is not clips]
    # Frameworks write the same iterations several times over. The fullest account counts.
    logs.sort(key=lambda one: (not one.is_timed, -one.iterations, not one.is_dated))
    only_file = logs[0] if len(surveys) == 1 and logs else None
    leader = next((one for one in logs if one.iterations), only_file)
    dated = [one for one in logs if one.is_dated]
    anchor = leader.origin if leader in dated else min((one.origin for one in dated), default=0.0)

    shared = Shared(writer, is_timed=bool(videos) or any(one.is_timed for one in logs))
    shared.ends_by_steps = {} if len(logs) > 1 else None
    transcripts = {}
    for one in logs:
        shift = _place(one, shared, anchor, has_dates=bool(dated))
        transcripts[one] = Transcript(shared, one, shift, leads=one is leader)
        transcripts[one].write()
    files = [_describe(*pair) for pair in transcripts.items()]
    filmed = None
    if videos:
        filmed = clips.write(writer, videos, anchor, bool(logs))
        shared.start = min(shared.start, anchor)
        shared.end = max(shared.end, anchor + filmed.seconds)
        name = videos[0].name if len(videos) == 1 else words.count(len(videos), "file")
        files.append({"name": name, "format": clips.NAME})

    start, end = (shared.start, shared.end) if math.isfinite(shared.start) else (0.0, 0.0)
    clock = transcripts[leader].clock if leader else Clock()
    counts = _counts(clock, list(transcripts.values()), filmed)
    writer.close(start, end, counts["steps"])
    return {
        "clock": "none" if not shared.is_timed else "wall" if dated else "relative",
        "start": start,
        "end": end,
        **counts,
        "reward": shared.reward and shared.reward.removeprefix(TUNE_PREFIX),
        "files": files,
        "notes": writer.notes,
        "skipped": writer.skipped,
    }


def _place(log: Survey, shared: Shared, anchor: float, has_dates: bool) -> float:
    """What takes the file's clock to the run's. Where that is a guess, the user is told."""
    notes = shared.writer.notes
    if shared.is_timed and not log.is_timed:
        notes.append(f"{log.source.name} has no times, so it is placed at the end.")
        return max(anchor, shared.end)
    if has_dates and not log.is_dated and not log.iterations:
        notes.append(f"{log.source.name} has no dates, so it begins with the run.")
    return 0.0 if log.is_dated else anchor - log.origin


def _counts(
    clock: Clock, transcripts: list[Transcript], filmed: clips.Filmed | None
) -> dict[str, int | None]:
    """Each from the best source that has it. `clock` is that of the leading file."""
    episodes, steps = sum(one.episodes for one in transcripts), clock.steps
    if steps is None and episodes:
        steps = sum(one.episode_steps for one in transcripts)
    elif steps is None and filmed is not None:
        steps = filmed.steps
    return {
        "steps": steps,
        "episodes": episodes or clock.episodes or (filmed.clips if filmed else 0) or None,
        "iterations": clock.iterations or None,
    }


def _describe(survey: Survey, transcript: Transcript) -> Json:
    return {
        "name": survey.source.name,
        "format": survey.format.NAME,
        "framework": survey.framework,
        "rows": transcript.rows,
        "skipped": transcript.skipped,
    }
