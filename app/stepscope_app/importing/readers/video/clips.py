"""Videos and folders of images: each clip is an episode."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

from stepscope import words
from stepscope.errors import StepscopeError
from stepscope_app.importing.common.source import Source
from stepscope_app.importing.common.writer import RunWriter
from stepscope_app.importing.readers.video import clip_decoding, clip_files
from stepscope_app.importing.readers.video.clip_files import Clip
from stepscope_app.importing.readers.video.clip_stream import ClipStream
from stepscope_app.importing.readers.video.clip_tolerance import Denoiser

NAME = "clips"
DESCRIPTION = "videos and folders of images"
MAX_PROBLEMS_LISTED = 20


class Filmed(NamedTuple):
    clips: int
    steps: int
    seconds: float


def recognises(source: Source) -> bool:
    return clip_decoding.container_of(source.head) is not None


def write(writer: RunWriter, sources: list[Source], start: float, has_logs: bool) -> Filmed:
    clips, strays = clip_files.clips_among(sources)
    problems: list[str] = []
    episodes, steps, now = 0, 0, start
    for name, own in itertools.groupby(clips, lambda clip: clip.stream):
        stream = ClipStream(writer, name, now)
        for clip in own:
            problems += _play(clip, stream)
        stream.close()
        episodes, steps, now = episodes + stream.episodes, steps + stream.steps, stream.now
    if not episodes and not has_logs:
        raise _nothing_to_show(problems, strays)

    writer.skipped += problems[:MAX_PROBLEMS_LISTED]
    if (more := len(problems) - MAX_PROBLEMS_LISTED) > 0:
        writer.skipped.append(f"{words.count(more, 'more file')} could not be read whole.")
    if strays:
        names = words.listing([source.name for source in strays])
        writer.notes.append(f"A picture by itself is no clip, so this leaves out {names}.")
    if episodes:
        writer.notes.append(
            "Each clip is an episode and each frame a step, with no reward. Their playing times"
            " are laid end to end."
        )
    if episodes and any(clip.is_sequence for clip in clips):
        rate = clip_decoding.DEFAULT_RATE
        writer.notes.append(f"Images have no times, so they play at {rate} a second.")
    return Filmed(episodes, steps, now - start)


def _play(clip: Clip, stream: ClipStream) -> list[str]:
    """Gives a sentence on each file that could not be read whole."""
    problems: list[str] = []
    denoiser = Denoiser()
    with contextlib.closing(clip_decoding.pictures(clip, problems)) as pictures:
        for picture in pictures:
            stream.add(clip.name, picture.number, denoiser.clean(picture), picture.seconds)
    stream.end_clip()
    return problems


def _nothing_to_show(problems: list[str], strays: list[Source]) -> StepscopeError:
    if problems:
        return StepscopeError(
            f"No clip can be read. {problems[0]} Check that the program closed its video writer,"
            " and that the copy is whole."
        )
    return strays[0].error(
        "a picture by itself is no clip. Name a video, or a folder with at least"
        f" {clip_files.MIN_IMAGES} numbered images."
    )
