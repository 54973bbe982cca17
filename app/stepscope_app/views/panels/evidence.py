"""The evidence of one moment as HTML: its frames, its numbers, the stack and the lines around."""

from __future__ import annotations

import numpy as np

from stepscope import words
from stepscope.runinfo.streams import Stream
from stepscope.store import schema
from stepscope.store.clocks import ROUNDING_SECONDS
from stepscope_app.data import digests, event_tables, imported, kept_frames, places
from stepscope_app.data.contents import Has
from stepscope_app.data.kept_frames import KeptFrame
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common import clip_names
from stepscope_app.findings.common.model import Finding
from stepscope_app.findings.detectors import KINDS
from stepscope_app.views.base import markup, pictures
from stepscope_app.views.base.markup import Html, tag

FILM_FRAMES_PER_SIDE = 5
LINES_BEFORE, LINES_AFTER = 4, 2
MAX_STACK_CHARS = 20_000
# A line that is stamped this soon after a moment was printed by then.
LINE_DELAY_SECONDS = 0.05


def evidence(
    data: RunData,
    moment: float,
    stream: Stream | None,
    finding: Finding | None,
    key: object = None,
    film_frames: int = FILM_FRAMES_PER_SIDE,
) -> Html:
    """Returns the frames of the image `key` around a moment, beside all else known of it."""
    stack = finding.evidence.get("stack") if finding else None
    advice = finding.advice if finding else None
    details = [
        _numbers(data, stream, moment),
        tag("p", tag("b", "What to do. "), markup.with_code(advice)) if advice else None,
        tag("pre", stack[-MAX_STACK_CHARS:]) if stack else None,
        _lines_around(data, moment),
    ]
    frames = _frames(data, stream, moment, finding, key, film_frames) if stream else None
    return tag(".evidence", frames, tag(".stack", details))


def _frames(
    data: RunData, stream: Stream, moment: float, finding: Finding | None, key: object, count: int
) -> Html | None:
    """Returns the kept frames just before and after a moment, above a filmstrip of more."""
    keys = kept_frames.image_keys(data, stream.id)
    if not keys:
        return None
    number = keys.get(str(key), next(iter(keys.values())))
    sides = kept_frames.frames_around(data, stream.id, number, moment, count)
    before, after = map(_with_pictures, sides)
    film = before + after
    if not film:
        return None
    kind = KINDS[finding.kind] if finding else None
    call = places.place_at(data, stream, moment)
    next_step = (after[0][0].episode, after[0][0].step) if after else None
    is_exact = call is not None and next_step == (call.episode, call.step)
    titles = ("Kept before", "This frame" if is_exact else "Kept after")
    if kind and kind.is_about_frames and is_exact:
        titles = ("Last good frame", "First bad frame")
    elif not after:
        titles = ("Last frame kept" if kind and kind.halts else "Kept before", "")
    pair = [
        _figure(title, *side[0])
        for title, side in zip(titles, (before[-1:], after), strict=True)
        if side
    ]
    thumbnails = (
        tag("img.after" if index >= len(before) else "img", src=picture, title=_position(frame))
        for index, (frame, picture) in enumerate(film)
    )
    onset = min(len(before), len(film) - 1)
    limits = {"min": 0, "max": len(film) - 1}
    slider = tag("input", type="range", **limits, value=onset, aria_label="Filmstrip")
    strip = [tag(".film", thumbnails), slider] if len(film) > 2 else None
    return tag(f".stack.frames.{finding.severity if finding else ''}", tag(".row", pair), strip)


def _with_pictures(kept: list[KeptFrame]) -> list[tuple[KeptFrame, str]]:
    """Pairs each frame with its data URI, and leaves out those that cannot be shown."""
    loaded = ((frame, frame.pixels()) for frame in kept)
    uris = ((frame, pictures.data_uri(pixels)) for frame, pixels in loaded if pixels is not None)
    return [(frame, uri) for frame, uri in uris if uri]


def _position(frame: KeptFrame) -> str:
    return f"episode {frame.episode:,}, step {frame.step:,}"


def _figure(title: str, frame: KeptFrame, picture: str) -> Html:
    caption = tag("figcaption", tag("b", title), tag("br"), _position(frame))
    return tag("figure", tag("img", src=picture, alt=f"{title}: {_position(frame)}"), caption)


def _numbers(data: RunData, stream: Stream | None, moment: float) -> Html:
    numbers = {"Time": markup.age(data, moment)}
    if data.has(Has.ITERATIONS):
        numbers |= _iteration_numbers(data, moment)
    columns = None if stream is None else places.call_at(data, stream, moment)
    if stream is not None and columns is not None:
        call = {name: values.item() for name, values in columns.items()}
        name = schema.CALL_NAMES.get(call["kind"], "call")
        is_past = (call["time"] + call["duration"]) / 1e9 < moment - 1e-6
        numbers |= {"Stream": stream.name, "Episode": f"{call['episode']:,}"}
        if clip := clip_names.names(data).get((stream.id, call["episode"])):
            numbers["Clip"] = clip
        numbers["After step" if is_past else "Step"] = f"{call['step']:,}"
        if not call["flags"] & schema.NO_DURATION:
            numbers[f"{name}() took"] = words.duration(call["duration"] / 1e9)
        if call["gap"] >= 0:
            numbers["Gap before"] = words.duration(call["gap"] / 1e9)
        if not call["flags"] & schema.NO_REWARD:
            numbers["Reward"] = words.number(call["reward"])
        if call["terminated"] or call["truncated"]:
            numbers["End"] = "terminated" if call["terminated"] else "truncated"
        memory = data.rows("resources", moment - 1, moment + 0.1)
        own = np.flatnonzero(memory["pid"] == stream.process.pid)
        if len(own):
            nearest = own[np.abs(memory["time"][own] / 1e9 - moment).argmin()]
            numbers["Memory"] = words.size(memory["rss"][nearest])
    entries = (tag("", tag("dt", name), tag("dd", value)) for name, value in numbers.items())
    return tag("dl.numbers", entries)


def _iteration_numbers(data: RunData, moment: float) -> dict[str, str]:
    """Returns the figures of the imported iteration and episode that were under way."""
    numbers = {}
    iterations = imported.iterations(data)
    is_later = iterations["start"].fillna(iterations["end"]) > moment + ROUNDING_SECONDS
    for last in iterations[~is_later].tail(1).itertuples():
        is_past = moment > last.end + ROUNDING_SECONDS
        numbers["After iteration" if is_past else "Iteration"] = f"{last.iteration:,}"
        if not np.isnan(last.duration):
            numbers["It took"] = words.duration(last.duration)
    episodes = data.digest(digests.STORED_EPISODES, moment, moment)
    for row in np.flatnonzero((episodes["start"] <= moment) & (moment <= episodes["end"]))[-1:]:
        numbers["Episode"] = f"{episodes['episode'][row]:,}"
        numbers["Its steps"] = f"{episodes['length'][row]:,}"
        numbers["Its reward"] = words.number(episodes["reward"][row])
    return numbers


def _lines_around(data: RunData, moment: float) -> Html | None:
    console = event_tables.console(data)
    delay = LINE_DELAY_SECONDS if data.has(Has.STEPS) else ROUNDING_SECONDS
    split = int(np.searchsorted(console["time"], moment + delay))
    lines = console.iloc[max(0, split - LINES_BEFORE) : split + LINES_AFTER]
    texts = [f"{markup.age(data, line.time)}  {line.text[:500]}" for line in lines.itertuples()]
    return tag("pre", "\n".join(texts)) if texts else None
