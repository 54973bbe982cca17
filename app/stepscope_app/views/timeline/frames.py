"""How bright one stream's frames are and how much they change, with bands where they are bad."""

from __future__ import annotations

import numpy as np

from stepscope.runinfo.streams import Stream
from stepscope.store.schema import Array, Columns
from stepscope_app.colours import BLUE, GREEN, ORANGE, PINK, SKY, YELLOW
from stepscope_app.data import digests
from stepscope_app.data.grouping import select, sorted_by
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.findings import marks
from stepscope_app.views.timeline.lane import Lane, Scene, coloured, fill_lines, stacked

CHANGE = "change from the frame before"
_IMAGE_COLOURS = (BLUE, PINK, ORANGE, SKY, YELLOW)


class FramesLane(Lane):
    height = 56

    def build(self) -> None:
        self._faults = self.add_boxes(0.13)
        self._levels = self.add_lines()

    def draw(self, scene: Scene) -> None:
        stream = scene.stream
        has_frames = stream is not None and any(
            source == stream.source for source, _ in scene.data.images()
        )
        if not self.show(has_frames) or stream is None:
            return
        levels = _levels(scene, stream)
        keys = np.unique(levels["key"]).tolist()[: len(_IMAGE_COLOURS)]
        lines = {CHANGE: _held(scene, levels["time"], levels["change"])}
        for key in keys:
            own = select(levels, levels["key"] == key)
            name = "brightness" if len(keys) == 1 else scene.data.image_name(stream.id, key)
            lines[name] = _held(scene, own["time"], own["brightness"])
        colours = dict(zip(lines, (GREEN, *_IMAGE_COLOURS), strict=False))
        top = max(16.0, fill_lines(self._levels, lines, colours))
        self.plot.y_range.update(start=-0.08 * top, end=1.12 * top)
        self.set_heading(
            f"Frames of {stream.name}", dict(reversed(colours.items())), "levels of 255"
        )

        faults = []
        for finding in scene.findings.values():
            if KINDS[finding.kind].is_about_frames:
                occurrences = occurrence_table(finding)
                own = occurrences[occurrences["stream_id"].eq(stream.id).fillna(False)]
                faults.append(
                    coloured(marks(scene, own, 0, 300), figures.SEVERITY_COLOURS[finding.severity])
                )
        figures.fill(self._faults, stacked(faults))


def _held(scene: Scene, times: Array, values: Array) -> tuple[Array, Array]:
    """A frame stands until the next: a slope across a pause would look like a fade."""
    xs, ys = scene.line(times, values.astype(float))
    return np.repeat(xs, 2)[1:], np.repeat(ys, 2)[:-1]


def _levels(scene: Scene, stream: Stream) -> Columns:
    """Each frame's own when close, else the lowest and the highest of each bin."""
    if scene.is_close:
        rows = scene.data.rows("frames", scene.start, scene.end, stream.source)
        levels = {name: rows[name] for name in ("stream", "key", "brightness", "change")}
        levels["time"] = rows["time"] / 1e9
    else:
        bins = scene.visible(scene.data.digest(digests.FRAME_BINS, scene.start, scene.end))
        pairs = {
            "stream": ("stream", "stream"),
            "key": ("key", "key"),
            "time": ("start", "end"),
            "brightness": ("darkest", "brightest"),
            "change": ("least_change", "most_change"),
        }
        levels = {name: np.append(bins[low], bins[high]) for name, (low, high) in pairs.items()}
    return sorted_by(select(levels, levels["stream"] == stream.id), "time")
