"""The evidence of the chosen occurrence or moment."""

from __future__ import annotations

from typing import Any

from stepscope_app.data.contents import Has
from stepscope_app.findings.common.model import occurrence_table
from stepscope_app.views.base import markup
from stepscope_app.views.base.labels import finding_name
from stepscope_app.views.base.markup import Content, button, tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View
from stepscope_app.views.panels.evidence import evidence


class Inspector(View):
    follows = ("version", "diagnosis", "finding", "occurrence", "moment", "stream")

    def build(self) -> Any:
        self._drawn: object = None
        return Surface(occurrence=self._step)

    def draw(self) -> None:
        selection = self.selection
        finding, occurrence = selection.chosen, selection.chosen_occurrence
        moment, stream = selection.inspected_moment, selection.inspected_stream
        heading = tag(".row", tag("h2", "Inspector"), self._title())
        # A live update must not put the filmstrip back while the user is at it.
        state = (heading, moment, stream, finding and finding.evidence.get("stack"))
        if state != self._drawn:
            self._drawn = state
            data, key = self.data, None if occurrence is None else occurrence["key"]
            is_brief = not (data.has(Has.STEPS) or data.images() or data.record.console())
            selector = ".panel.inspector.brief" if is_brief else ".panel.inspector"
            content = evidence(data, moment, stream, finding, key)
            self.layout.display(tag(selector, heading, content))

    def _title(self) -> Content:
        finding = self.selection.chosen
        if finding is None:
            is_latest = self.selection.moment is None
            return tag("h3", "The latest moment" if is_latest else "The chosen moment")
        title = [markup.severity_icon(finding.severity), tag("h3", finding_name(finding))]
        count = len(occurrence_table(finding))
        if count <= 1:
            return title
        position = tag("span.soft.push", f"{self.selection.occurrence % count + 1:,} of {count:,}")
        buttons = button("Previous", "occurrence", -1), button("Next", "occurrence", 1)
        return [title, position, tag(".choices", buttons)]

    def _step(self, direction: str) -> None:
        selection = self.selection
        selection.choose(selection.finding, selection.occurrence + (1 if direction == "1" else -1))
