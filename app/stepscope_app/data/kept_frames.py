"""Finds the whole frames that were kept, by step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.errors import UsageError
from stepscope.store import evidence, schema
from stepscope.store.clocks import ROUNDING_SECONDS
from stepscope.store.decode import source_of
from stepscope.store.layout import Host
from stepscope.store.schema import Array
from stepscope_app.data.grouping import select
from stepscope_app.data.run_data import RunData, until_refresh

# Seconds on each side of a moment, widened until frames turn up.
_SEARCH_WIDTHS = (2.0, 30.0, 600.0)


@dataclass(frozen=True)
class KeptFrame:
    host: Host
    digest: int
    episode: int
    step: int
    time: float
    is_blank: bool

    def pixels(self) -> Array | None:
        return evidence.load_frame(self.host, self.digest)


@until_refresh
def _kept_hashes(data: RunData, host: Host) -> Array:
    return np.array(sorted(evidence.kept_hashes(host)), np.uint64)


def image_keys(data: RunData, stream: int) -> dict[str, int]:
    source = source_of(stream)
    return {event["name"]: key for (owner, key), event in data.images().items() if owner == source}


def frames_around(
    data: RunData, stream: int, key: int, moment: float, each_side: int
) -> tuple[list[KeptFrame], list[KeptFrame]]:
    """The nearest kept frames before a moment, and those from it on."""
    host = data.stream(stream).process.host
    for width in _SEARCH_WIDTHS:
        rows = data.rows("frames", moment - width, moment + width, source_of(stream))
        rows = select(rows, (rows["stream"] == stream) & (rows["key"] == key))
        rows = select(rows, np.isin(rows["hash"], _kept_hashes(data, host)))
        split = int(np.searchsorted(rows["time"] / 1e9, moment - ROUNDING_SECONDS))
        if split or width == _SEARCH_WIDTHS[-1] or moment - width < data.stream(stream).opened:
            break

    def frame(row: int) -> KeptFrame:
        episode, step, digest = (rows[name].item(row) for name in ("episode", "step", "hash"))
        is_blank = bool(rows["flags"][row] & schema.BLANK)
        return KeptFrame(host, digest, episode, step, rows["time"].item(row) / 1e9, is_blank)

    # Of a run of equal frames, its two ends say it all.
    hashes = rows["hash"]
    is_edge = np.ones(len(hashes), bool)
    is_edge[1:-1] = (hashes[1:-1] != hashes[:-2]) | (hashes[1:-1] != hashes[2:])
    is_edge[max(0, split - 1) : split + 1] = True
    edges = np.flatnonzero(is_edge)
    before, after = edges[edges < split][-each_side:], edges[edges >= split][:each_side]
    return [frame(row) for row in before], [frame(row) for row in after]


def frame_at(
    data: RunData, episode: int, step: int, stream: str | None, key: str | None
) -> Array | None:
    episodes = data.frame_episodes()
    images = {
        (data.stream(stream_id).name, data.image_name(stream_id, number)): (stream_id, number)
        for stream_id, number in episodes[["stream", "key"]]
        .drop_duplicates()
        .itertuples(index=False)
    }
    wanted = [
        image
        for names, image in images.items()
        if stream in (None, names[0]) and key in (None, names[1])
    ]
    if len(wanted) != 1:
        choices = "; ".join(f"stream={one!r}, key={other!r}" for one, other in list(images)[:8])
        raise UsageError(
            f"Name one of the run's images: {choices}." if images else "This run has no frames."
        )
    stream_id, number = wanted[0]
    own = episodes[
        (episodes["stream"] == stream_id)
        & (episodes["key"] == number)
        & (episodes["episode"] == episode)
    ]
    if own.empty:
        return None
    rows = data.rows("frames", own["start"].iloc[0], own["end"].iloc[0], source_of(stream_id))
    is_it = (
        (rows["stream"] == stream_id)
        & (rows["key"] == number)
        & (rows["episode"] == episode)
        & (rows["step"] == step)
    )
    hashes = rows["hash"][is_it]
    return (
        evidence.load_frame(data.stream(stream_id).process.host, hashes.item(0))
        if len(hashes)
        else None
    )
