"""`stepscope ls`: lists a store's runs."""

from __future__ import annotations

import argparse
import json
import time

from stepscope import words
from stepscope.remote import mirror
from stepscope.runinfo import catalog
from stepscope.runinfo.overview import Overview, overviews


def main(options: argparse.Namespace) -> int:
    store = catalog.open_store(options.store)
    runs = overviews(store)
    if options.json:
        print(json.dumps([_as_json(run) for run in runs], indent=2))
    elif not runs:
        print(f"There is no run in {mirror.name_of(store)} yet. {catalog.HOW_TO_RECORD}.")
    else:
        print_table(runs)
        for run in runs:
            if run.error:
                print(words.printable(run.error))
    return 0


def print_table(runs: list[Overview]) -> None:
    table = [("ID", "NAME", "STATUS", "STARTED", "DURATION", "STEPS", "SIZE"), *map(_as_row, runs)]
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def _as_json(run: Overview) -> dict[str, object]:
    fields = ("id", "name", "status", "start", "end", "steps", "size", "error")
    return {**{field: getattr(run, field) for field in fields}, "path": str(run.path)}


def _as_row(run: Overview) -> tuple[str, ...]:
    return (
        words.printable(run.path.name),
        words.printable(" ".join(run.name.split())),
        run.status or "unreadable",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run.start)),
        "?" if run.end is None else words.duration(run.end - run.start),
        "?" if run.steps is None else f"{run.steps:,}",
        "?" if run.size is None else words.size(run.size),
    )
