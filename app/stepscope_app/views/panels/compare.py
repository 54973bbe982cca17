"""Runs side by side, aligned by age or by step, and the findings that recur at the same age."""

from __future__ import annotations

import contextlib
import time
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
from stepscope_app.findings.common.model import INFO, Finding, occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.findings.diagnosis import diagnose
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.axis import LABELS, axis_of
from stepscope_app.views.base.markup import button, tag
from stepscope_app.views.base.selection import toggled
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View, column, plot_pane

RUNS_AT_FIRST = 4
MAX_RUNS_LISTED = 200
MAX_MARKS = 400
# First onsets within this share of each other are at the same age.
SAME_AGE_SHARE = 0.15
UNITS = {"time": "By age", "step": "By step"}


@dataclass(frozen=True)
class Outline:
    """What a comparison needs of a run, in each of the UNITS, so that the run can be let go."""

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
        return cls(_label(data.record.manifest), length, findings)


def recurring(outlines: list[Outline], unit: str) -> list[tuple[Finding, str]]:
    """A sentence for each problem that first appears at about the same age in several runs."""
    firsts: dict[str, dict[int, tuple[float, Finding]]] = defaultdict(dict)
    for number, outline in enumerate(outlines):
        for finding, onsets in outline.findings:
            if finding.severity != INFO:
                firsts[problem_id(finding)].setdefault(number, (float(onsets[unit].min()), finding))
    found = []
    for runs in firsts.values():
        ages = np.array([age for age, _ in runs.values()])
        alike = max((ages[np.abs(ages - age) <= SAME_AGE_SHARE * age] for age in ages), key=len)
        if len(alike) > 1:
            finding = next(iter(runs.values()))[1]
            line = f' ("{finding.evidence["line"][:80]}")' if "line" in finding.evidence else ""
            age = (
                words.duration(np.median(alike))
                if unit == "time"
                else words.count(np.median(alike), "step")
            )
            found.append(
                (
                    finding,
                    f"{KINDS[finding.kind].title}{line} first appears at about the same age"
                    f" in {len(alike)} of {len(outlines)} runs: after {age}.",
                )
            )
    return found


class Compare(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        own = self.data.record.path
        runs = [
            run for run in catalog.list_runs(own.parent) if "error" not in run[1] and run[0] != own
        ]
        self._others = {
            path.name: (path, _label(manifest)) for path, manifest in runs[:MAX_RUNS_LISTED]
        }
        namesakes = [
            path.name
            for path, manifest in runs[:MAX_RUNS_LISTED]
            if manifest["name"] == self.data.record.name
        ]
        self._chosen = (namesakes or list(self._others))[: RUNS_AT_FIRST - 1]
        self._outlines: dict[Path, Outline] = {}
        self._unit = "time"
        self._controls = Surface(unit=self._align, toggle=self._toggle)
        self._plot = figures.new_figure(1, y_range=(1, 0))
        self._plot.min_border_left = 190
        self._lives, self._marks = (
            figures.source("right", "y"),
            figures.source("x", "y", "colour", "size", "text"),
        )
        self._plot.hbar(
            "y",
            0.5,
            "right",
            source=self._lives,
            color=GREY,
            fill_alpha=0.2,
            line_color=None,
        )
        figures.add_tooltip(
            self._plot,
            self._plot.scatter(
                "x",
                "y",
                source=self._marks,
                color="colour",
                size="size",
                marker="diamond",
                line_color=None,
            ),
        )
        return column(self._controls, plot_pane(self._plot))

    def draw(self) -> None:
        self._plot.visible = bool(self._others)
        if not self._others:
            self._controls.display(
                markup.empty("The store has no other run to compare this one with.")
            )
            return
        paths = [self._others[name][0] for name in self._chosen]
        for path in set(paths).difference(self._outlines):
            with contextlib.suppress(StepscopeError):
                self._outlines[path] = Outline.of(RunData(path))
        outlines = [
            Outline.of(self.data),
            *(self._outlines[path] for path in paths if path in self._outlines),
        ]
        self._draw_plot(outlines)
        sentences = [
            tag("p", markup.sign(finding.severity), " ", text)
            for finding, text in recurring(outlines, self._unit)
        ]
        addable = {
            name: label for name, (_, label) in self._others.items() if name not in self._chosen
        }
        self._controls.display(
            tag(
                ".stack.pad",
                tag(
                    ".row",
                    markup.choices("unit", UNITS, self._unit),
                    (
                        button(f"{self._others[name][1]} ×", "toggle", name, title="Leave out")
                        for name in self._chosen
                    ),
                    markup.dropdown("toggle", {"": "Add a run…", **addable}, "", "Add a run")
                    if addable
                    else None,
                ),
                sentences or tag("p.soft", "No fault recurs at the same age in these runs."),
            )
        )

    def _draw_plot(self, outlines: list[Outline]) -> None:
        figures.label_rows(self._plot, [outline.label for outline in outlines], 30, longest=28)
        figures.set_x_unit(self._plot, self._unit)
        self._plot.xaxis.axis_label = LABELS[self._unit]
        figures.fill(
            self._lives,
            {
                "right": [one.length[self._unit] for one in outlines],
                "y": list(range(len(outlines))),
            },
        )
        marks = [
            (
                x,
                row,
                figures.SEVERITY_COLOURS[finding.severity],
                7 if index else 16,
                finding.summary[:200] if not index else KINDS[finding.kind].title,
            )
            for row, outline in enumerate(outlines)
            for finding, onsets in reversed(outline.findings)
            for index, x in enumerate(
                onsets[self._unit][:: 1 + len(onsets[self._unit]) // MAX_MARKS].tolist()
            )
        ]
        figures.fill(
            self._marks,
            dict(zip(self._marks.data, map(list, zip(*marks, strict=True)), strict=False)),
        )

    def _align(self, unit: str) -> None:
        self._unit = unit if unit in UNITS else "time"
        self.redraw()

    def _toggle(self, name: str) -> None:
        if name in self._others:
            self._chosen = toggled(self._chosen, name)
            self.redraw()


def _label(manifest: dict[str, Any]) -> str:
    return (
        f"{manifest['name'][:40]},"
        f" {time.strftime('%b %d %H:%M:%S', time.localtime(manifest['created']))}"
    )
