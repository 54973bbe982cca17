"""The process tree, with how each process ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stepscope import words
from stepscope.runinfo.processes import Process
from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import Html, tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import CardView

MAX_ROWS = 500
_TONES = {"running": "good", "clean": "", "unknown": "", "terminated": "", "interrupted": "warning"}


def _tree(data: RunData) -> Iterator[tuple[Process, int]]:
    """Yields each process with its depth in the tree, parents before their children."""
    children: dict[Process | None, list[Process]] = defaultdict(list)
    for process in sorted(data.record.processes, key=lambda one: (one.birth or 0, one.pid)):
        parent = data.record.process_at(process.host, process.parent or 0, process.start)
        children[None if parent is process else parent].append(process)
    waiting = [(process, 0) for process in reversed(children[None])]
    while waiting:
        process, depth = waiting.pop()
        yield process, depth
        waiting += [(child, depth + 1) for child in reversed(children[process])]


def process_card(data: RunData) -> Html:
    """Returns a table of the processes, each under its parent."""
    processes, samples = data.record.processes, data.process_samples()
    if not data.has(Has.RESOURCES) and not any(one.end.time for one in processes):
        return markup.empty("The imported files tell of no process's end.")
    if not processes:
        return markup.empty("No process was recorded.")

    def row(process: Process, depth: int) -> Html:
        end = process.end
        is_unknown = not data.has(Has.RESOURCES) and not end.time
        detail = "" if end.kind in ("clean", "running") or is_unknown else str(end)
        badge = tag(f"span.badge.{_TONES.get(end.kind, 'error')}", end.kind.replace("_", " "))
        indent = f"padding-left:{10 + 16 * max(0, depth - 1)}px"
        host = f" on {process.host.name}" if len(data.record.hosts) > 1 else ""
        ended = "" if end.time is None else markup.age(data, end.time)
        peak = words.size(samples[process]["rss"].max()) if process in samples else "?"
        cells = [
            tag("td.tight", "└ " if depth else "", tag("b", process.label), style=indent),
            tag("td.tight", f"{process.known_pid or '?'}{host}"),
            tag("td.tight", f"{markup.age(data, process.start)} – {ended}"),
            tag("td.tight", peak),
            tag("td", badge, " ", detail),
            tag("td.soft", tag("code", " ".join(process.command)[:200])),
        ]
        return tag("tr", cells, data_action="moment" if end.time else None, data_value=end.time)

    rows = [row(*entry) for entry in islice(_tree(data), MAX_ROWS)]
    left_out = len(processes) - len(rows)
    return markup.join(
        markup.table(["Process", "Pid", "Lived", "Peak memory", "End", "Command"], rows),
        tag("p.pad.soft", f"{left_out:,} more are in run.processes().") if left_out > 0 else None,
    )


class Processes(CardView):
    card = process_card

    def build(self) -> Any:
        return Surface(moment=lambda moment: self.selection.reveal(float(moment)))
