"""The one widget that the views are made of: HTML whose `data-action` elements call Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import param
from panel.reactive import ReactiveHTML

from stepscope_app.views.base.markup import BEHAVIOUR, STYLE, Content, join

_SHOW = """
const scrolled = [...root.querySelectorAll(".scroll")].map((element) => element.scrollTop)
root.innerHTML = data.content.html
root.querySelectorAll(".scroll").forEach((element, index) => {
  const chosen = element.querySelector("[data-centre]")
  element.scrollTop = chosen ? chosen.offsetTop - element.clientHeight / 2 : scrolled[index] ?? 0
})
"""
_LISTEN = """
const send = (event) => {
  const target = event.target.closest("[data-action]")
  if (!target) return
  const isField = target.matches("select, input")
  const isKey = event.type === "keydown" && event.key === "Enter" && target.matches("div, tr")
  if (isField ? event.type === "change" : event.type === "click" || isKey) {
    const value = target.dataset.value ?? target.value
    // Of quick changes Panel sends only the last, so each carries the few before it.
    const request = [Math.random(), target.dataset.action, value]
    const sent = [...(data.requests.sent ?? []), request]
    data.requests = {sent: sent.slice(-20)}
  }
}
for (const type of ["click", "change", "keydown"]) root.addEventListener(type, send)
for (const type of ["click", "input"]) root.addEventListener(type, stepscopeLocally)
"""


class Surface(ReactiveHTML):
    # In dicts, since Panel rewrites the markup in a string parameter.
    content = param.Dict(default={"html": ""})
    requests = param.Dict(default={})

    _template = '<div id="root" class="s"></div>'
    _scripts: ClassVar[dict[str, Any]] = {"render": BEHAVIOUR + _LISTEN + _SHOW, "content": _SHOW}

    def __init__(self, **actions: Callable[[str], object]) -> None:
        super().__init__(sizing_mode="stretch_width", margin=0, stylesheets=[STYLE])  # type: ignore[no-untyped-call]
        self._actions = actions
        self._answered: set[float] = set()
        self.param.watch(self._act, "requests")

    def display(self, *contents: Content) -> None:
        """Only a change is sent, so that an open menu stays open during live updates."""
        markup = str(join(*contents))
        if markup != self.content["html"]:
            self.content = {"html": markup}

    def _act(self, event: Any) -> None:
        requests = event.new.get("sent", [])
        answered, self._answered = self._answered, {number for number, _, _ in requests}
        for number, action, value in requests:
            if number not in answered and action in self._actions:
                self._actions[action](str(value))
