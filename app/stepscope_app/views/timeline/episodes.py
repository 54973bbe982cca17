"""A row for each stream. Those with faults come first, and the rest fold into one row."""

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
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.plots import style
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.plots.filters import is_fault, visible_streams
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.findings import range_boxes
from stepscope_app.views.timeline.lane import Lane, coloured

MAX_ROWS = 8
ROW_HEIGHT = 16
# With more episodes than this in a row, they are drawn as one bar.
MAX_BOXES = 300
_BOX_RADIUS = 0.36  # in rows
_SHADES = np.array([GREY, "#a9b0ba"])


def _worst_first(viewport: Viewport) -> list[Stream]:
    """Returns the visible streams, ordered by their errors, then their warnings, then by name."""
    score: Counter[int] = Counter()
    for finding in viewport.findings.values():
        weight = {"error": 1_000_000, "warning": 1000}.get(finding.severity, 0)
        affected = occurrence_table(finding)["stream_id"].dropna().unique().tolist()
        score.update(dict.fromkeys(affected, weight))
    streams = visible_streams(viewport.data)
    return sorted(streams, key=lambda one: (-score[one.id], one.group, len(one.name), one.name))


class EpisodesLane(Lane):
    def build(self) -> None:
        self._episodes = self.add_boxes(0.45, has_tooltip=True)
        self._faults = self.add_boxes(0.9)
        self._streams: list[Stream] = []

    def stream_in_row(self, y: float) -> Stream | None:
        return self._streams[round(y)] if 0 <= round(y) < len(self._streams) else None

    def draw(self, viewport: Viewport) -> None:
        streams = _worst_first(viewport)
        if not self.show(bool(streams)):
            return
        shown = len(streams) if len(streams) <= MAX_ROWS else MAX_ROWS - 1
        self._streams = streams[:shown]
        folded = [f"{len(streams) - shown:,} others"] if shown < len(streams) else []
        figures.label_rows(self.plot, [one.name for one in self._streams] + folded, ROW_HEIGHT)
        row_of = {stream.id: min(row, shown) for row, stream in enumerate(streams)}

        parts = [self._row(viewport, stream, row) for row, stream in enumerate(self._streams)]
        if folded:
            parts.append(_activity(viewport, {stream.source for stream in streams[shown:]}, shown))
        figures.fill(self._episodes, stacked(parts))

        faults = []
        for finding in reversed(viewport.findings.values()):
            kind = KINDS[finding.kind]
            if is_fault(finding) and (kind.spoils_episode or kind.halts):
                occurrences = occurrence_table(finding).dropna(subset="stream_id")
                rows = occurrences["stream_id"].astype("int64").map(row_of).fillna(shown)
                boxes = range_boxes(viewport, occurrences, rows.to_numpy(float), _BOX_RADIUS)
                faults.append(coloured(boxes, style.SEVERITY_COLOURS[finding.severity]))
        figures.fill(self._faults, stacked(faults))
        self.set_heading("Episodes", {"with a fault": VERMILION} if faults else {})

    def _row(self, viewport: Viewport, stream: Stream, row: int) -> Columns:
        episodes = _visible_episodes(viewport, stream)
        if episodes is None:
            return _activity(viewport, {stream.source}, row)
        texts = [
            f"{stream.name}, episode {one.episode:,}: {words.count(one.last_step, 'step')}"
            + ("" if one.lacks_reward else f", reward {words.number(one.reward)}")
            for one in episodes.itertuples()
        ]
        return {
            "left": viewport.axis.x(episodes["start"].to_numpy()),
            "right": viewport.axis.x(episodes["end"].to_numpy()),
            "bottom": np.full(len(episodes), row - _BOX_RADIUS),
            "top": np.full(len(episodes), row + _BOX_RADIUS),
            "colour": _SHADES[episodes["episode"].to_numpy() % 2],
            "text": np.array(texts, object),
        }


def _visible_episodes(viewport: Viewport, stream: Stream) -> pd.DataFrame | None:
    """Returns a stream's visible episodes, or None if they are too many to tell apart."""
    part = digests.CALL_EPISODES if stream.has_step_rows else digests.STORED_EPISODES
    found, count = [], 0
    for chunk in viewport.data.digested(part.table):
        is_visible = viewport.overlaps(*chunk.time_range)
        if chunk.digest is not None and chunk.segment.source == stream.source and is_visible:
            own = select(chunk.digest[part], chunk.digest[part]["stream"] == stream.id)
            found.append(own)
            count += len(viewport.visible(own)["start"])
            if count > MAX_BOXES:
                return None
    episodes = merging.merge_episodes(concatenate(found or [part.empty()]), ["stream"])
    return episodes[viewport.overlaps(episodes["start"], episodes["end"])]


def _activity(viewport: Viewport, sources: set[int], row: int) -> Columns:
    """Returns one bar from the first to the last visible call or episode of the sources."""
    bins = select(viewport.call_bins, np.isin(viewport.call_bins["source"], list(sources)))
    if not len(bins["start"]):
        bins = viewport.visible_digest(digests.STORED_EPISODES)
        bins = select(bins, np.isin(bins["stream"], list(sources)))
    extent = [(bins["start"].min(), bins["end"].max())] if len(bins["start"]) else []
    ranges = pd.DataFrame(extent, columns=["start", "end"], dtype=float)
    boxes = range_boxes(viewport, ranges, row, _BOX_RADIUS)
    return coloured(boxes, GREY, "Too many episodes to tell apart")
