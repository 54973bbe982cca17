"""The served page: the run picker, the dashboard of one run, and the states without one."""

from __future__ import annotations

import argparse
import logging
import time
from pathlib import Path
from typing import Any

import panel as pn

from stepscope.errors import StepscopeError, describe
from stepscope.remote import mirror
from stepscope.runinfo import catalog
from stepscope.store.layout import Json
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import STYLE, Content, tag
from stepscope_app.views.base.selection import Selection
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import column
from stepscope_app.views.dashboard import Dashboard
from stepscope_app.views.server import access, link

REFRESH_MILLISECONDS = 1000
LISTING_SECONDS = 3.0
MAX_RUNS_IN_PICKER = 200
_LINKED = ["finding", "occurrence", "moment", "stream", "window", "axis", "scalars"]


def serve_page(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="panel serve app --args")
    parser.add_argument("--store")
    page(catalog.open_store(parser.parse_known_args(arguments)[0].store)).servable(
        title="stepscope"
    )


def page(store: Path) -> Any:
    if STYLE not in pn.config.global_css:
        pn.config.global_css.append(STYLE)
    refusal = access.refusal()
    return _message("No access", tag("p", refusal)) if refusal else _Page(store).layout


class _Page:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._runs: dict[str, tuple[Path, Json]] = {}
        self._listed_at = 0.0
        self._wanted = ""
        self._selection: Selection | None = None
        self._bar = Surface(run=lambda name: self._open({"run": [name]}))
        self._body = column()
        self.layout = column(self._bar, self._body)
        arguments = pn.state.session_args or {}
        self._open(
            {
                name: [value.decode(errors="replace") for value in values]
                for name, values in arguments.items()
            }
        )
        pn.state.onload(self._start)

    def _start(self) -> None:
        self._refresh()
        pn.state.add_periodic_callback(self._refresh, REFRESH_MILLISECONDS)

    def _open(self, query: link.Query) -> None:
        self._selection, self._wanted = None, link.first(query, "run")
        try:
            self._list_runs()
            self._body.objects = [self._content(query)]
        except Exception as error:
            self._fail(error)
        self._show_bar()

    def _content(self, query: link.Query) -> Any:
        if not self._runs:
            return _welcome(self._store)
        # Only by looking it up in the listing, so that no URL can name a path.
        namesakes = (
            name
            for name, (_, manifest) in self._runs.items()
            if self._wanted in ("", manifest["name"])
        )
        name = self._wanted if self._wanted in self._runs else next(namesakes, None)
        if name is None:
            return _message(
                "No such run",
                tag("p", f"The store has no run {self._wanted[:200]!r}. Choose one above."),
            )
        readable = [one for one, (_, manifest) in self._runs.items() if "error" not in manifest]
        self._wanted = name if self._wanted or not readable else readable[0]
        selection = Selection(RunData(self._runs[self._wanted][0]))
        link.apply_query(selection, query)
        dashboard = Dashboard(selection)
        dashboard.details.open(link.first(query, "tab"))

        def keep_link(*events: object) -> None:
            if pn.state.location is not None:
                pn.state.location.search = link.to_query(selection, dashboard.details.tab)

        selection.param.watch(keep_link, [*_LINKED, "diagnosis"])
        dashboard.details.param.watch(keep_link, "tab")
        self._selection = selection
        return dashboard.layout

    def _refresh(self) -> None:
        try:
            if time.monotonic() - self._listed_at > LISTING_SECONDS or not self._runs:
                was_empty = not self._runs
                self._list_runs()
                if was_empty and self._runs:
                    self._open({})
                self._show_bar()
            if self._selection is not None and not self._selection.is_settled:
                with pn.io.hold():
                    self._selection.refresh()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """One run's trouble leaves the picker, and so all other runs, within reach."""
        if not isinstance(error, StepscopeError):
            logging.getLogger(__name__).exception("Cannot show a run")
        text = str(error) if isinstance(error, StepscopeError) else describe(error)
        self._selection = None
        self._body.objects = [_message("This cannot be shown", tag("p", text))]

    def _list_runs(self) -> None:
        self._listed_at = time.monotonic()
        self._runs = {
            path.name: (path, manifest) for path, manifest in catalog.list_runs(self._store)
        }

    def _show_bar(self) -> None:
        names = [
            *list(self._runs)[:MAX_RUNS_IN_PICKER],
            *([self._wanted] if self._wanted in self._runs else []),
        ]
        options = {name: _label(self._runs[name][1]) for name in names}
        if self._wanted not in options:
            options = {"": "Choose a run…", **options}
        self._bar.display(
            tag(
                ".row.bar",
                markup.brand(),
                markup.dropdown("run", options, self._wanted, "Run") if self._runs else None,
                markup.theme_switch(),
            )
        )


def _label(manifest: Json) -> str:
    return (
        f"{manifest['name'][:60]} ·"
        f" {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(manifest['created']))}"
    )


def _message(title: str, *content: Content) -> Any:
    surface = Surface()
    surface.display(tag(".panel.stack.welcome", tag("h1", title), content))
    return surface


def _welcome(store: Path) -> Any:
    return _message(
        "No runs yet",
        tag("p", "Add one line to your training script:"),
        tag("pre", "import stepscope\nenv = stepscope.watch(env)"),
        tag("p", "Or record it with no change:"),
        tag("pre", "stepscope run -- python train.py"),
        tag("p", "Or see a small run with real faults:"),
        tag("pre", "stepscope demo"),
        tag(
            "p.soft",
            "This page watches ",
            tag("code", mirror.name_of(store)),
            " and opens the first run by itself.",
        ),
    )
