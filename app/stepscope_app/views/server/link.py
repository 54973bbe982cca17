"""The selection as a URL's query, so that a link shows a colleague the same view."""

from __future__ import annotations

import math
from urllib.parse import urlencode

from stepscope_app.views.base.selection import AXES, Selection

Query = dict[str, list[str]]


def to_query(selection: Selection, tab: str) -> str:
    """Times are seconds since the run was created, which is the same on every machine."""
    origin = selection.data.record.manifest["created"]
    fields: dict[str, object] = {"run": selection.data.record.path.name}
    if selection.finding:
        fields |= {"finding": selection.finding, "occurrence": selection.occurrence + 1}
    elif selection.moment is not None:
        fields |= {"at": f"{selection.moment - origin:.6f}", "stream": selection.stream}
    if selection.window is not None:
        fields |= {
            name: f"{time - origin:.6f}"
            for name, time in zip(("from", "to"), selection.window, strict=True)
        }
    fields |= {"axis": selection.axis, "scalar": selection.scalars, "tab": tab}
    return "?" + urlencode(fields, doseq=True, errors="replace")


def apply_query(selection: Selection, query: Query) -> None:
    """What makes no sense in a link is left out."""
    origin = selection.data.record.manifest["created"]
    start, end, moment, occurrence = (
        _number(query, name) for name in ("from", "to", "at", "occurrence")
    )
    selection.change(
        finding=first(query, "finding"),
        occurrence=max(0, int(occurrence or 1) - 1),
        moment=None if moment is None else origin + moment,
        stream=first(query, "stream"),
        window=(origin + start, origin + end)
        if start is not None and end is not None and start < end
        else None,
        axis=first(query, "axis") if first(query, "axis") in AXES else "time",
        scalars=list(
            dict.fromkeys(query.get("scalar", [] if "axis" in query else selection.scalars))
        ),
    )


def first(query: Query, name: str) -> str:
    return next(iter(query.get(name, [])), "")


def _number(query: Query, name: str) -> float | None:
    try:
        value = float(first(query, name))
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 1e9 else None
