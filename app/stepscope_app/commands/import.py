"""`stepscope import`: makes runs from logs, tables, event files and videos."""

from __future__ import annotations

import argparse
import shlex

from stepscope import words
from stepscope_app.data.run_data import RunData
from stepscope_app.findings import verdict
from stepscope_app.findings.common.model import is_fault
from stepscope_app.findings.diagnosis import diagnose
from stepscope_app.importing.importer import import_paths


def main(options: argparse.Namespace) -> int:
    outcome = import_paths(options.paths, options.store, options.name, options.one_run)
    store = "" if options.store is None else f" --store {shlex.quote(options.store)}"
    for path, is_new in outcome.runs:
        data = RunData(path)
        imported = data.record.imported
        assert imported is not None
        findings, figures = diagnose(data).findings, verdict.figures(data)
        worst = next(iter(findings), None)
        title = f"{'Imported' if is_new else 'Already imported:'} {data.record.name} ({path.name})"
        lines = [
            f"{title}: {', '.join(figures)}" if figures else title,
            f"From {words.listing(imported.describe_files())}.",
            *imported.skipped,
            *imported.notes,
            worst.summary if worst and is_fault(worst) else verdict.headline(data, findings),
            f"{words.count(len(findings), 'finding')}: stepscope diagnose {path.name}{store}",
        ]
        print(words.printable("\n  ".join(lines)))
    if outcome.left_out:
        files = words.listing(outcome.left_out, 6)
        print(words.printable(f"Left out, of no known format: {files}."))
    return 0
