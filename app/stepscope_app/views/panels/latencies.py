"""Where the time went, and the percentiles of each kind of wait."""

from __future__ import annotations

from stepscope import words
from stepscope_app.data import time_split
from stepscope_app.data.digests import timing
from stepscope_app.data.run_data import RunData
from stepscope_app.plots import style
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import Html, tag
from stepscope_app.views.base.view import CardView

MAX_ROWS = 100
_COLUMNS = ("total", "median", "p90", "p99", "p99.9", "longest")


def latency_card(data: RunData) -> Html:
    """Returns a bar of where the time went, above a table of each wait's percentiles."""
    percentiles = time_split.percentiles(data)
    if percentiles.empty:
        return markup.empty("No call, phase or iteration was timed in this run.")
    seconds_by_timer = time_split.time_split(data)
    split = {timing.phase_name(name): seconds for name, seconds in seconds_by_timer.items()}
    total = sum(split.values())
    colours = style.wait_colours(data, list(split))
    shares = (
        tag("", style=f"flex:{seconds / total};background:{colours[name]}", title=name)
        for name, seconds in split.items()
    )
    keys = [(f"{name} {words.percent(split[name] / total)}", colours[name]) for name in split]
    rows = (
        tag(
            "tr",
            tag("td", row["wait"]),
            tag("td.tight", f"{row['count']:,}"),
            (tag("td.tight", words.duration(row[name])) for name in _COLUMNS),
        )
        for row in percentiles.head(MAX_ROWS).to_dict("records")
    )
    bar = [markup.legend("Where the time went", keys), tag(".share", shares)] if total else None
    headings = ["Wait", "Count", "Total", "Median", "p90", "p99", "p99.9", "Longest"]
    return markup.join(tag(".stack.pad", bar) if bar else None, markup.table(headings, rows))


class Latencies(CardView):
    card = latency_card
