"""A row for each stream. Troubled streams come first, and the rest fold into one row."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pandas as pd

from stepscope import words
from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Columns
from stepscope_app.colours import GREY, VERMILION
from stepscope_app.data import digests
from stepscope_app.data.digests import merging
from stepscope_app.data.grouping import concatenate, select
from stepscope_app.findings.common.model import INFO, occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.findings import marks
from stepscope_app.views.timeline.lane import Lane, Scene, coloured, stacked

MAX_ROWS = 8
ROW_HEIGHT = 16
# With more episodes than this in a row, they are drawn as one bar.
MAX_BOXES = 300
_SHADES = np.array([GREY, "#a9b0ba"])


def troubled_first(scene: Scene) -> list[Stream]:
    trouble: Counter[int] = Counter()
    for finding in scene.findings.values():
        weight = {"error": 1_000_000, "warning": 1000}.get(finding.severity, 0)
        trouble.update(
            dict.fromkeys(occurrence_table(finding)["stream_id"].dropna().unique().tolist(), weight)
        )
    streams = [
        one for one in scene.data.record.streams.values() if not (one.is_hidden or one.is_batch)
    ]
    return sorted(streams, key=lambda one: (-trouble[one.id], one.group, len(one.name), one.name))


class EpisodesLane(Lane):
    def build(self) -> None:
        self._episodes = self.add_boxes(0.45, has_tooltip=True)
        self._faults = self.add_boxes(0.9)
        self._streams: list[Stream] = []

    def stream_in_row(self, y: float) -> Stream | None:
        return self._streams[round(y)] if 0 <= round(y) < len(self._streams) else None

    def draw(self, scene: Scene) -> None:
        streams = troubled_first(scene)
        if not self.show(bool(streams)):
            return
        shown = len(streams) if len(streams) <= MAX_ROWS else MAX_ROWS - 1
        self._streams = streams[:shown]
        folded = [f"{len(streams) - shown:,} others"] if shown < len(streams) else []
        figures.label_rows(
            self.plot, [stream.name for stream in self._streams] + folded, ROW_HEIGHT
        )
        row_of = {stream.id: min(row, shown) for row, stream in enumerate(streams)}

        parts = [self._row(scene, stream, row) for row, stream in enumerate(self._streams)]
        if folded:
            parts.append(_activity(scene, {stream.source for stream in streams[shown:]}, shown))
        figures.fill(self._episodes, stacked(parts))

        faults = []
        for finding in reversed(scene.findings.values()):
            kind = KINDS[finding.kind]
            if finding.severity != INFO and (kind.spoils_episode or kind.halts):
                occurrences = occurrence_table(finding).dropna(subset="stream_id")
                rows = (
                    occurrences["stream_id"]
                    .astype("int64")
                    .map(row_of)
                    .fillna(shown)
                    .to_numpy(float)
                )
                faults.append(
                    coloured(
                        marks(scene, occurrences, rows, 0.36),
                        figures.SEVERITY_COLOURS[finding.severity],
                    )
                )
        figures.fill(self._faults, stacked(faults))
        self.set_heading("Episodes", {"with a fault": VERMILION} if faults else {})

    def _row(self, scene: Scene, stream: Stream, row: int) -> Columns:
        episodes = _episodes_in_sight(scene, stream)
        if episodes is None:
            return _activity(scene, {stream.source}, row)
        texts = [
            f"{stream.name}, episode {one.episode:,}: {words.count(one.last_step, 'step')}"
            + ("" if one.lacks_reward else f", reward {words.number(one.reward)}")
            for one in episodes.itertuples()
        ]
        return {
            "left": scene.axis.x(episodes["start"].to_numpy()),
            "right": scene.axis.x(episodes["end"].to_numpy()),
            "bottom": np.full(len(episodes), row - 0.36),
            "top": np.full(len(episodes), row + 0.36),
            "colour": _SHADES[episodes["episode"].to_numpy() % 2],
            "text": np.array(texts, object),
        }


def _episodes_in_sight(scene: Scene, stream: Stream) -> pd.DataFrame | None:
    """None where they are too many to tell apart."""
    part = digests.CALL_EPISODES if stream.has_step_rows else digests.STORED_EPISODES
    found, count = [], 0
    for chunk in scene.data.digested(part.table):
        is_in_sight = chunk.time_range[0] <= scene.end and chunk.time_range[1] >= scene.start
        if chunk.digest is not None and chunk.segment.source == stream.source and is_in_sight:
            own = select(chunk.digest[part], chunk.digest[part]["stream"] == stream.id)
            found.append(own)
            count += len(scene.visible(own)["start"])
            if count > MAX_BOXES:
                return None
    episodes = merging.merge_episodes(concatenate(found or [part.empty()]), ["stream"])
    return episodes[(episodes["end"] >= scene.start) & (episodes["start"] <= scene.end)]


def _activity(scene: Scene, sources: set[int], row: int) -> Columns:
    bins = select(scene.call_bins, np.isin(scene.call_bins["source"], list(sources)))
    if not len(bins["start"]):
        bins = scene.visible(scene.data.digest(digests.STORED_EPISODES, scene.start, scene.end))
        bins = select(bins, np.isin(bins["stream"], list(sources)))
    starts, ends = (
        [extreme(times)] if len(times) else []
        for extreme, times in ((np.min, bins["start"]), (np.max, bins["end"]))
    )
    boxes = coloured(
        marks(scene, pd.DataFrame({"start": starts, "end": ends}, dtype=float), row, 0.36),
        GREY,
    )
    return {**boxes, "text": np.full(len(boxes["left"]), "Too many episodes to tell apart", object)}
