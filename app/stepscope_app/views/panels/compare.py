"""Runs side by side, aligned by age or by step, and the findings that recur at the same age."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepscope import words
from stepscope.errors import StepscopeError
from stepscope.runinfo import catalog
from stepscope_app.colours import GREY
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.identity import problem_id
from stepscope_app.findings.common.model import Finding, occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.findings.diagnosis import diagnose
from stepscope_app.plots import style
from stepscope_app.plots.binning.axis import LABELS, axis_of
from stepscope_app.plots.filters import is_fault
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.labels import run_label
from stepscope_app.views.base.markup import button, tag
from stepscope_app.views.base.selection import toggled
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column, plot_pane

INITIAL_RUNS = 4
MAX_RUNS_LISTED = 200
MAX_MARKS_PER_FINDING = 400
# First onsets within this share of each other are at the same age.
SAME_AGE_SHARE = 0.15
UNITS = {"time": "By age", "step": "By step"}


@dataclass(frozen=True)
class Outline:
    """A run's length and its findings' onsets in each of the UNITS, kept in place of its data."""

    label: str
    length: dict[str, float]
    findings: list[tuple[Finding, dict[str, np.ndarray[Any, Any]]]]

    @classmethod
    def of(cls, data: RunData) -> Outline:
        axes = {unit: axis_of(data, unit) for unit in UNITS}
        findings = [
            (finding, {unit: axis.x(starts) for unit, axis in axes.items()})
            for finding in diagnose(data).findings
            if len(starts := occurrence_table(finding)["start"].dropna().to_numpy())
        ]
        length = {unit: float(axis.x(data.time_range()[1])) for unit, axis in axes.items()}
        return cls(run_label(data.record.manifest, is_short=True), length, findings)


def recurring(outlines: list[Outline], unit: str) -> list[tuple[Finding, str]]:
    """Returns a sentence for each problem that begins at about the same age in several runs."""
    firsts: dict[str, dict[int, tuple[float, Finding]]] = defaultdict(dict)
    for number, outline in enumerate(outlines):
        for finding, onsets in outline.findings:
            if is_fault(finding):
                firsts[problem_id(finding)].setdefault(number, (float(onsets[unit].min()), finding))
    found = []
    for runs in firsts.values():
        ages = np.array([age for age, _ in runs.values()])
        alike = max((ages[np.abs(ages - age) <= SAME_AGE_SHARE * age] for age in ages), key=len)
        if len(alike) > 1:
            finding = next(iter(runs.values()))[1]
            line = f' ("{finding.evidence["line"][:80]}")' if "line" in finding.evidence else ""
            median = np.median(alike)
            age = words.duration(median) if unit == "time" else words.count(median, "step")
            sentence = (
                f"{KINDS[finding.kind].title}{line} first appears at about the same age"
                f" in {len(alike)} of {len(outlines)} runs: after {age}."
            )
            found.append((finding, sentence))
    return found


class Compare(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        own = self.data.record
        listed = catalog.list_runs(own.path.parent)
        runs = [run for run in listed if "error" not in run[1] and run[0] != own.path]
        runs = runs[:MAX_RUNS_LISTED]
        self._paths = {path.name: path for path, _ in runs}
        self._labels = {path.name: run_label(manifest, is_short=True) for path, manifest in runs}
        same_name = [path.name for path, manifest in runs if manifest["name"] == own.name]
        self._chosen = (same_name or list(self._paths))[: INITIAL_RUNS - 1]
        self._outlines: dict[Path, Outline] = {}
        self._unit = "time"
        self._controls = Surface(unit=self._align, toggle=self._toggle)
        self._plot = figures.new_figure(1, y_range=(1, 0))
        self._plot.min_border_left = 190
        self._bars = figures.source("right", "y")
        options = {"color": GREY, "fill_alpha": 0.2, "line_color": None}
        self._plot.hbar("y", 0.5, "right", source=self._bars, **options)
        self._marks = figures.source("x", "y", "colour", "size", "text")
        options = {"color": "colour", "size": "size", "marker": "diamond", "line_color": None}
        figures.add_tooltip(self._plot, self._plot.scatter("x", "y", source=self._marks, **options))
        return column(self._controls, plot_pane(self._plot))

    def draw(self) -> None:
        self._plot.visible = bool(self._paths)
        if not self._paths:
            note = markup.empty("The store has no other run to compare this one with.")
            self._controls.display(note)
            return
        paths = [self._paths[name] for name in self._chosen]
        for path in set(paths).difference(self._outlines):
            with contextlib.suppress(StepscopeError):
                self._outlines[path] = Outline.of(RunData(path))
        others = [self._outlines[path] for path in paths if path in self._outlines]
        outlines = [Outline.of(self.data), *others]
        self._draw_plot(outlines)
        sentences = [
            tag("p", markup.severity_icon(finding.severity), " ", text)
            for finding, text in recurring(outlines, self._unit)
        ] or [tag("p.soft", "No fault recurs at the same age in these runs.")]
        self._controls.display(tag(".stack.pad", self._pickers(), sentences))

    def _pickers(self) -> markup.Html:
        chosen = (
            button(f"{self._labels[name]} ×", "toggle", name, title="Leave out")
            for name in self._chosen
        )
        addable = {name: label for name, label in self._labels.items() if name not in self._chosen}
        menu = markup.dropdown("toggle", {"": "Add a run…", **addable}, "", "Add a run")
        units = markup.choices("unit", UNITS, self._unit)
        return tag(".row", units, chosen, menu if addable else None)

    def _draw_plot(self, outlines: list[Outline]) -> None:
        figures.label_rows(self._plot, [outline.label for outline in outlines], 30, max_chars=28)
        style.set_x_unit(self._plot, self._unit)
        self._plot.xaxis.axis_label = LABELS[self._unit]
        lengths = [outline.length[self._unit] for outline in outlines]
        figures.fill(self._bars, {"right": lengths, "y": list(range(len(outlines)))})
        marks = []
        for row, outline in enumerate(outlines):
            for finding, onsets in reversed(outline.findings):
                xs, colour = onsets[self._unit], style.SEVERITY_COLOURS[finding.severity]
                first, *later = xs[:: 1 + len(xs) // MAX_MARKS_PER_FINDING].tolist()
                marks.append((first, row, colour, 16, finding.summary[:200]))
                marks += [(x, row, colour, 7, KINDS[finding.kind].title) for x in later]
        columns = map(list, zip(*marks, strict=True))
        figures.fill(self._marks, dict(zip(self._marks.data, columns, strict=False)))

    def _align(self, unit: str) -> None:
        self._unit = unit if unit in UNITS else "time"
        self.redraw()

    def _toggle(self, name: str) -> None:
        if name in self._paths:
            self._chosen = toggled(self._chosen, name)
            self.redraw()
