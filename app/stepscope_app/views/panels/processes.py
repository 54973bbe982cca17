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
from stepscope_app.views.base.view import View

MAX_ROWS = 500
_TONES = {"running": "good", "clean": "", "unknown": "", "terminated": "", "interrupted": "warning"}


def _tree(data: RunData) -> Iterator[tuple[Process, int]]:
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
    samples = data.process_samples()
    if not data.has(Has.RESOURCES) and not any(one.end.time for one in data.record.processes):
        return markup.empty("The imported files tell of no process's end.")

    def row(process: Process, depth: int) -> Html:
        end = process.end
        is_plain = end.kind in ("clean", "running") or (
            not data.has(Has.RESOURCES) and not end.time
        )
        peak = words.size(samples[process]["rss"].max()) if process in samples else "?"
        return tag(
            "tr",
            tag(
                "td.tight",
                "└ " if depth else "",
                tag("b", process.label),
                style=f"padding-left:{10 + 16 * max(0, depth - 1)}px",
            ),
            tag(
                "td.tight",
                f"{process.known_pid or '?'}"
                + (f" on {process.host.name}" if len(data.record.hosts) > 1 else ""),
            ),
            tag(
                "td.tight",
                f"{markup.age(data, process.start)} –"
                f" {'' if end.time is None else markup.age(data, end.time)}",
            ),
            tag("td.tight", peak),
            tag(
                "td",
                tag(f"span.badge.{_TONES.get(end.kind, 'error')}", end.kind.replace("_", " ")),
                " ",
                "" if is_plain else str(end),
            ),
            tag("td.soft", tag("code", " ".join(process.command)[:200])),
            data_action="moment" if end.time else None,
            data_value=end.time,
        )

    rows = [row(*entry) for entry in islice(_tree(data), MAX_ROWS)]
    left_out = len(data.record.processes) - len(rows)
    return markup.join(
        markup.table(["Process", "Pid", "Lived", "Peak memory", "End", "Command"], rows)
        if rows
        else markup.empty("No process was recorded."),
        tag("p.pad.soft", f"{left_out:,} more are in run.processes().") if left_out > 0 else None,
    )


class Processes(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        return Surface(moment=lambda moment: self.selection.reveal(float(moment)))

    def draw(self) -> None:
        self.layout.display(process_card(self.data))
