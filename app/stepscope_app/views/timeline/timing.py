"""How long each call took, and where the time went."""

from __future__ import annotations

import numpy as np

from stepscope import words
from stepscope_app.data.contents import Has
from stepscope_app.plots import style
from stepscope_app.plots.binning.viewport import Viewport, stacked
from stepscope_app.plots.binning.waits import latency_bands, time_shares
from stepscope_app.views.base import figures
from stepscope_app.views.timeline.lane import BOX_SIDES, Lane, coloured


class LatencyLane(Lane):
    height = 104
    y_axis_type = "log"

    def build(self) -> None:
        self._bands = self.add_boxes(0.15)
        self._peaks = figures.source("x", "until", "y", "colour", "text")
        peaks = {"source": self._peaks, "color": "colour"}
        self.plot.segment("x", "y", "until", "y", line_width=1.5, **peaks)
        dots = self.plot.scatter("x", "y", size=3, line_color=None, **peaks)
        figures.add_tooltip(self.plot, dots)
        self.plot.yaxis.formatter = style.formatter("seconds")
        self.plot.yaxis[0].ticker.desired_num_ticks = 4

    def draw(self, viewport: Viewport) -> None:
        data, by_name = viewport.data, latency_bands(viewport)
        if not self.show(bool(by_name or (data.record.streams and data.has(Has.STEPS)))):
            return
        # The legend names the whole after its parts.
        colours = style.wait_colours(data, sorted(by_name, key=lambda name: name == "iteration"))
        self.set_heading("Latency", colours, "shortest to longest")
        bands, peaks = [], []
        for name in sorted(by_name, key=lambda name: (name != "gap", name == "step")):
            band = coloured(by_name[name], colours[name])
            bands.append({**band, "right": band["left" if viewport.is_zoomed_in else "right"]})
            texts = [f"{name}: {words.duration(top)}" for top in band["top"].tolist()]
            peak = {"x": band["left"], "until": band["right"], "y": band["top"]}
            peaks.append({**peak, "colour": band["colour"], "text": np.array(texts, object)})
        boxes = stacked(bands)
        figures.fill(self._bands, boxes)
        figures.fill(self._peaks, stacked(peaks))
        if boxes and len(boxes["top"]):
            low, high = boxes["bottom"].min() / 1.5, boxes["top"].max() * 2
            self.plot.y_range.update(start=min(low, high / 200), end=high)


class TimeSplitLane(Lane):
    height = 36

    def build(self) -> None:
        self._shares = figures.source(*BOX_SIDES, "colour")
        self.plot.quad(*BOX_SIDES, source=self._shares, color="colour")
        self.plot.y_range.update(start=0, end=100)
        self.plot.yaxis.ticker = [0, 100]
        self.plot.yaxis.formatter = style.formatter("percent")

    def draw(self, viewport: Viewport) -> None:
        shares = time_shares(viewport)
        if self.show(bool(shares)):
            colours = style.wait_colours(viewport.data, list(shares))
            self.set_heading("Time split", colours)
            parts = [coloured(boxes, colours[name]) for name, boxes in shares.items()]
            figures.fill(self._shares, stacked(parts))
