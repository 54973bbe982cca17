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
from stepscope_app.views.base.labels import run_label
from stepscope_app.views.base.markup import STYLE, Content, tag
from stepscope_app.views.base.selection import USER_CHOICES, Selection
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import column
from stepscope_app.views.dashboard import Dashboard
from stepscope_app.views.server import access, link

REFRESH_MILLISECONDS = 1000
RELIST_SECONDS = 3.0
MAX_RUNS_IN_PICKER = 200


def serve_page(arguments: list[str]) -> None:
    """Marks the page as servable, for the store that `panel serve --args` names."""
    parser = argparse.ArgumentParser(prog="panel serve app --args")
    parser.add_argument("--store")
    options, _ = parser.parse_known_args(arguments)
    page(catalog.open_store(options.store)).servable(title="stepscope")


def page(store: Path) -> Any:
    """Returns one visitor's page, or the reason why they may not see it."""
    if STYLE not in pn.config.global_css:
        pn.config.global_css.append(STYLE)
    refusal = access.refusal_reason()
    return _message("No access", tag("p", refusal)) if refusal else _Page(store).layout


class _Page:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._paths: dict[str, Path] = {}
        self._manifests: dict[str, Json] = {}
        self._listed_at = 0.0
        self._wanted = ""
        self._selection: Selection | None = None
        self._bar = Surface(run=lambda name: self._open({"run": [name]}))
        self._body = column()
        self.layout = column(self._bar, self._body)
        arguments = pn.state.session_args or {}
        query = {
            name: [value.decode(errors="replace") for value in values]
            for name, values in arguments.items()
        }
        self._open(query)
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
        if not self._paths:
            return _welcome(self._store)
        # Only by looking it up in the listing, so that no URL can name a path.
        manifests = self._manifests
        matches = (one for one in manifests if self._wanted in ("", manifests[one]["name"]))
        name = self._wanted if self._wanted in manifests else next(matches, None)
        if name is None:
            text = f"The store has no run {self._wanted[:200]!r}. Choose one above."
            return _message("No such run", tag("p", text))
        readable = [one for one, manifest in manifests.items() if "error" not in manifest]
        self._wanted = name if self._wanted or not readable else readable[0]
        selection = Selection(RunData(self._paths[self._wanted]))
        link.apply_query(selection, query)
        dashboard = Dashboard(selection)
        dashboard.details.open(link.first(query, "tab"))

        def keep_link(*events: object) -> None:
            if pn.state.location is not None:
                pn.state.location.search = link.to_query(selection, dashboard.details.tab)

        selection.param.watch(keep_link, [*USER_CHOICES, "diagnosis"])
        dashboard.details.param.watch(keep_link, "tab")
        self._selection = selection
        return dashboard.layout

    def _refresh(self) -> None:
        try:
            if time.monotonic() - self._listed_at > RELIST_SECONDS or not self._paths:
                was_empty = not self._paths
                self._list_runs()
                if was_empty and self._paths:
                    self._open({})
                self._show_bar()
            if self._selection is not None and not self._selection.is_settled:
                with pn.io.hold():
                    self._selection.refresh()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Shows an error in place of the run. The picker stays, so other runs can be opened."""
        if not isinstance(error, StepscopeError):
            logging.getLogger(__name__).exception("Cannot show a run")
        text = str(error) if isinstance(error, StepscopeError) else describe(error)
        self._selection = None
        self._body.objects = [_message("This cannot be shown", tag("p", text))]

    def _list_runs(self) -> None:
        self._listed_at = time.monotonic()
        runs = catalog.list_runs(self._store)
        self._paths = {path.name: path for path, _ in runs}
        self._manifests = {path.name: manifest for path, manifest in runs}

    def _show_bar(self) -> None:
        names = [*list(self._paths)[:MAX_RUNS_IN_PICKER], self._wanted]
        options = {name: run_label(self._manifests[name]) for name in names if name in self._paths}
        if self._wanted not in options:
            options = {"": "Choose a run…", **options}
        picker = markup.dropdown("run", options, self._wanted, "Run") if self._paths else None
        self._bar.display(tag(".row.bar", markup.brand(), picker, markup.theme_switch()))


def _message(title: str, *content: Content) -> Any:
    surface = Surface()
    surface.display(tag(".panel.stack.welcome", tag("h1", title), content))
    return surface


def _welcome(store: Path) -> Any:
    name = tag("code", mirror.name_of(store))
    return _message(
        "No runs yet",
        tag("p", "Add one line to your training script:"),
        tag("pre", "import stepscope\nenv = stepscope.watch(env)"),
        tag("p", "Or record it with no change:"),
        tag("pre", "stepscope run -- python train.py"),
        tag("p", "Or see a small run with real faults:"),
        tag("pre", "stepscope demo"),
        tag("p.soft", "This page watches ", name, " and opens the first run by itself."),
    )
