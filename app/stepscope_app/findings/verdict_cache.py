"""The worst finding of each ended run, kept in its store so that a list of runs reads no steps."""

from __future__ import annotations

import contextlib
from pathlib import Path

from stepscope import __version__
from stepscope.store import layout
from stepscope.store.layout import Json
from stepscope_app.data.run_data import RunData
from stepscope_app.findings import verdict
from stepscope_app.findings.common.model import Finding, occurrence_table

FOLDER = ".diagnosed"


def summarize_verdict(data: RunData, findings: list[Finding]) -> Json:
    return {
        "stepscope": __version__,
        "headline": verdict.headline(data, findings),
        "severity": findings[0].severity if findings else None,
        "kind": findings[0].kind if findings else None,
        "count": sum(len(occurrence_table(finding)) for finding in findings[:1]),
    }


def save_verdict(data: RunData, findings: list[Finding]) -> None:
    """Saves an ended run's verdict beside its folder, which reading never changes, if it may."""
    store = data.record.path.parent
    if data.record.is_complete and (store / ".gitignore").exists():
        with contextlib.suppress(OSError):
            (store / FOLDER).mkdir(exist_ok=True)
            layout.write_json(_path(data.record.path), summarize_verdict(data, findings))


def load_verdict(run: Path) -> Json | None:
    """Returns the saved verdict, or None if this version has not diagnosed the run."""
    with contextlib.suppress(OSError):
        known = layout.read_json(_path(run)) or {}
        if known.get("stepscope") == __version__ and isinstance(known.get("headline"), str):
            return known
    return None


def _path(run: Path) -> Path:
    return run.parent / FOLDER / f"{run.name}.json"
