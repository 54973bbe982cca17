"""The verdict, and the list of findings."""

from __future__ import annotations

from typing import Any

from stepscope_app.views.base import markup
from stepscope_app.views.base.cards import finding_card, verdict_card
from stepscope_app.views.base.markup import tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View


class Verdict(View):
    follows = ("version", "diagnosis")

    def build(self) -> Any:
        return Surface()

    def draw(self) -> None:
        self.layout.display(verdict_card(self.data, self.selection.diagnosis))


class FindingsList(View):
    follows = ("diagnosis", "finding")

    def build(self) -> Any:
        return Surface(choose=self.selection.choose)

    def draw(self) -> None:
        selection = self.selection
        cards = []
        for key, finding in selection.findings.items():
            as_button = {"data_action": "choose", "data_value": key, "role": "button"}
            cards.append(finding_card(finding, key == selection.finding, **as_button, tabindex=0))
        if not cards:
            so_far = " so far" if selection.is_live else ""
            text = "Looking for faults…" if selection.diagnosis is None else f"No findings{so_far}."
            cards = [tag(".panel", markup.empty(text))]
        self.layout.display(tag(".stack", cards))
