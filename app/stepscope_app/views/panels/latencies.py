"""Where the time went, and the percentiles of each kind of wait."""

from __future__ import annotations

from typing import Any

from stepscope import words
from stepscope_app.data import time_split
from stepscope_app.data.run_data import RunData
from stepscope_app.views.base import figures, markup
from stepscope_app.views.base.markup import Html, tag
from stepscope_app.views.base.surface import Surface
from stepscope_app.views.base.view import View

MAX_ROWS = 100
_COLUMNS = ("total", "median", "p90", "p99", "p99.9", "longest")


def latency_card(data: RunData) -> Html:
    split = {
        name.removeprefix("phase:"): seconds
        for name, seconds in time_split.time_split(data).items()
    }
    total = sum(split.values())
    if time_split.percentiles(data).empty:
        return markup.empty("No call, phase or iteration was timed in this run.")
    colours = figures.wait_colours(data, list(split))
    shares = (
        tag("", style=f"flex:{seconds / total};background:{colours[name]}", title=name)
        for name, seconds in split.items()
    )
    keys = [
        (f"{name} {words.percent(seconds / total)}", colours[name])
        for name, seconds in split.items()
    ]
    rows = (
        tag(
            "tr",
            tag("td", row["wait"]),
            tag("td.tight", f"{row['count']:,}"),
            (tag("td.tight", words.duration(row[name])) for name in _COLUMNS),
        )
        for row in time_split.percentiles(data).head(MAX_ROWS).to_dict("records")
    )
    return markup.join(
        tag(".stack.pad", markup.legend("Where the time went", keys), tag(".share", shares))
        if total
        else None,
        markup.table(["Wait", "Count", "Total", "Median", "p90", "p99", "p99.9", "Longest"], rows),
    )


class Latencies(View):
    follows = ("diagnosis",)

    def build(self) -> Any:
        return Surface()

    def draw(self) -> None:
        self.layout.display(latency_card(self.data))
