"""Every run of the store, with its status and worst finding. Listing them reads no steps."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from stepscope import words
from stepscope.errors import StepscopeError
from stepscope.runinfo.overview import Overview, overviews
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import ERROR, WARNING
from stepscope_app.findings.diagnosis import diagnose
from stepscope_app.findings.verdict_cache import load_verdict, save_verdict, summarize_verdict
from stepscope_app.views.base import markup
from stepscope_app.views.base.cards import status_badge
from stepscope_app.views.base.labels import local_time
from stepscope_app.views.base.markup import Content, Html, button, tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View

# One click diagnoses runs for about this long.
DIAGNOSING_SECONDS = 5.0


class RunsTable(View):
    follows = ()

    def build(self) -> Any:
        self._diagnosed: dict[Path, dict[str, Any]] = {}
        self._waiting: list[Path] = []
        return Surface(diagnose=self._diagnose_more)

    def draw(self) -> None:
        own, diagnosis = self.data.record.path, self.selection.diagnosis
        runs = overviews(own.parent)
        if diagnosis is not None:
            self._diagnosed[own] = summarize_verdict(self.data, diagnosis.findings)
        known = {run.path: self._diagnosed.get(run.path) or load_verdict(run.path) for run in runs}
        self._waiting = [run.path for run in runs if not known[run.path] and not run.error]
        action = button(f"Diagnose {words.count(len(self._waiting), 'other')}", "diagnose")
        count = tag("span.soft", words.count(len(runs), "run"))
        headings = ["Run", "Status", "Started", "Duration", "Steps", "Worst finding"]
        table = markup.table(headings, (self._row(run, known[run.path]) for run in runs))
        self.layout.display(tag(".row.pad", count, action if self._waiting else None), table)

    def _row(self, run: Overview, known: dict[str, Any] | None) -> Html:
        worst: Content = tag("span.soft", run.error or "not diagnosed yet")
        if known:
            severity = known.get("severity")
            icon = markup.severity_icon(severity) if severity in (ERROR, WARNING) else None
            worst = [icon, " ", known["headline"]]
        query = urlencode({"run": run.path.name}, errors="replace")
        return tag(
            "tr.chosen" if run.path == self.data.record.path else "tr",
            tag("td.tight", tag("a", run.name[:40], href=f"?{query}", title=run.id)),
            tag("td.tight", status_badge(run.status or "unreadable")),
            tag("td.tight", local_time(run.start, "%Y-%m-%d %H:%M")),
            tag("td.tight", "?" if run.end is None else words.duration(run.end - run.start)),
            tag("td.tight", "?" if run.steps is None else f"{run.steps:,}"),
            tag("td", worst),
        )

    def _diagnose_more(self, _: str) -> None:
        deadline = time.monotonic() + DIAGNOSING_SECONDS
        for path in self._waiting:
            try:
                data = RunData(path)
                findings = diagnose(data).findings
                save_verdict(data, findings)
                self._diagnosed[path] = summarize_verdict(data, findings)
            except StepscopeError as error:
                self._diagnosed[path] = {"headline": str(error)}
            if time.monotonic() > deadline:
                break
        self.redraw()
