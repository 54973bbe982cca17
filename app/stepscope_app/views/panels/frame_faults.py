"""Tells the good frames of one image from the bad, by the findings about frames."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from stepscope.store import schema
from stepscope.store.clocks import ROUNDING_SECONDS
from stepscope.store.schema import Array, Columns
from stepscope_app.data import kept_frames
from stepscope_app.data.kept_frames import KeptFrame
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import Finding, is_fault, occurrence_table
from stepscope_app.findings.detectors import KINDS


def is_frame_fault(finding: Finding) -> bool:
    return is_fault(finding) and KINDS[finding.kind].is_about_frames


class FrameFaults:
    """The stretches of time in which one image of one stream was bad, for whatever reason."""

    def __init__(self, data: RunData, stream: int, key: int, findings: Iterable[Finding]) -> None:
        self._data, self._stream, self._key = data, stream, key
        images = kept_frames.image_keys(data, stream)
        other_images = [name for name, number in images.items() if number != key]
        spans = [np.empty((0, 2))]
        for table in map(occurrence_table, filter(is_frame_fault, findings)):
            is_own = table["stream_id"].eq(stream).fillna(False) & ~table["key"].isin(other_images)
            spans.append(table.loc[is_own, ["start", "end"]].to_numpy(float))
        ordered = pd.DataFrame(np.concatenate(spans), columns=["start", "end"]).sort_values("start")
        self._starts = ordered["start"].to_numpy()
        # Spans of different findings may overlap, so each ends where all so far have ended.
        self._ends = ordered.max(axis=1).cummax().to_numpy()

    def covers(self, times: Array) -> Array:
        """Marks the Unix times that lie within an occurrence."""
        begun = np.searchsorted(self._starts, times + ROUNDING_SECONDS, "right")
        is_inside: Array = times - ROUNDING_SECONDS <= np.append(-np.inf, self._ends)[begun]
        return is_inside

    def is_bad(self, frame: KeptFrame) -> bool:
        return bool(self.covers(np.array([frame.time]))[0])

    def onset(self, moment: float) -> float:
        """Returns when the fault at a moment began, if need be several resets before it."""
        episodes = self._data.frame_episodes()
        own = episodes[(episodes["stream"] == self._stream) & (episodes["key"] == self._key)]
        firsts, lasts = own["start"].to_numpy(), own["end"].to_numpy()
        begun = int(np.searchsorted(self._starts, moment + ROUNDING_SECONDS, "right"))
        if not begun or not len(own):
            return moment
        starts, ends = self._starts[:begun], np.append(-np.inf, self._ends[: begun - 1])
        episode = np.searchsorted(firsts, starts + ROUNDING_SECONDS, "right") - 1
        is_from_reset = (episode > 0) & (starts <= firsts[episode] + ROUNDING_SECONDS)
        survives_reset = is_from_reset & (ends >= lasts[episode - 1] - ROUNDING_SECONDS)
        return float(starts[~survives_reset & (starts > ends)][-1])

    def last_good(self, moment: float) -> tuple[KeptFrame | None, bool]:
        """Returns the last good frame kept before the fault, and whether it was the very last."""

        def is_good(rows: Columns) -> Array:
            is_bad = self.covers(rows["time"] / 1e9) | (rows["flags"] & schema.BLANK > 0)
            # A freeze that began just before a reset is too short there to be an occurrence.
            changes = np.flatnonzero(rows["hash"][1:] != rows["hash"][:-1])
            is_bad[changes[-1] + 2 if len(changes) else 1 :] = True
            return ~is_bad

        onset = self.onset(moment)
        return kept_frames.last_frame_where(self._data, self._stream, self._key, onset, is_good)
