"""Affected against healthy: a plot for each association."""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import models

from stepscope_app.colours import BLUE, VERMILION
from stepscope_app.findings.common.model import Association, Finding, basis_of
from stepscope_app.plots import style
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.labels import finding_name
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column, plot_pane

MAX_DOTS = 600
_UNITS = {"s": "seconds", "bytes": "bytes", "%": "percent"}


def association_plot(association: Association) -> Any:
    """Returns a strip plot of the signal's values at affected and at healthy moments."""
    basis = basis_of(association)
    plot = figures.new_figure(1, y_range=(1.5, -0.5))
    labels = [f"affected ({len(basis.affected):,})", f"healthy ({len(basis.healthy):,})"]
    figures.label_rows(plot, labels, 34)
    plot.xaxis.formatter = style.formatter(_UNITS.get(basis.unit, "number"))
    if not basis.unit:
        is_metric = association.signal.startswith("metric:")
        plot.xaxis.axis_label = "value" if is_metric else "times just before"
    random = np.random.default_rng(0)
    groups = (basis.affected, VERMILION, 8), (basis.healthy, BLUE, 6)
    for row, (values, colour, size) in enumerate(groups):
        ranks = np.unique(np.linspace(0, len(values) - 1, MAX_DOTS).astype(int))
        xs = np.sort(values)[ranks] if values else np.zeros(0)
        ys = row + random.uniform(-0.28, 0.28, len(xs))
        plot.scatter(xs, ys, color=colour, size=size, alpha=0.6, line_color=None)
    return plot


class Associations(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        self._note, self._plots = Surface(), plot_pane()
        self._drawn: object = None
        return column(self._note, self._plots)

    def draw(self) -> None:
        pairs: list[tuple[Finding, Association]] = [
            (finding, association)
            for finding in self.selection.findings.values()
            for association in finding.associations
        ]
        note = markup.empty("No signal sets a finding's moments apart from healthy ones.")
        self._note.display(None if pairs else note)
        state = [association for _, association in pairs]
        if state != self._drawn:
            self._drawn = state
            parts = []
            for finding, association in pairs:
                sentence = tag("p", tag("b", f"{finding_name(finding)}. "), association.summary)
                parts += [figures.caption(sentence), association_plot(association)]
            plots = models.Column(children=parts, sizing_mode="stretch_width")
            plots.update(spacing=4, margin=(8, 0))
            self._plots.object = plots if parts else None
