"""The verdict and the findings as HTML, for the dashboard, notebooks and the report."""

from __future__ import annotations

from stepscope_app.data import imported
from stepscope_app.data.hosts import clock_figure
from stepscope_app.data.run_data import RunData
from stepscope_app.findings import verdict
from stepscope_app.findings.common.model import Finding, occurrence_table
from stepscope_app.findings.detectors import KINDS
from stepscope_app.findings.diagnosis import Diagnosis, diagnose
from stepscope_app.views.base import markup
from stepscope_app.views.base.markup import STYLE, Html, tag

_TONES = {"running": "good", "finished": "", "imported": "", "interrupted": "warning"}
MAX_PROBLEMS = 3


def finding_name(finding: Finding) -> str:
    """Tells apart the findings of one kind that are about different calls or phases."""
    place = finding.evidence.get("place")
    name = KINDS[finding.kind].title
    return f"{name}: {place.removeprefix('phase:')}" if isinstance(place, str) else name


def status_badge(status: str) -> Html:
    return tag(
        f"span.badge.{_TONES.get(status, 'error')}", "● live" if status == "running" else status
    )


def verdict_card(data: RunData, diagnosis: Diagnosis | None) -> Html:
    headline = (
        "Looking for faults…" if diagnosis is None else verdict.headline(data, diagnosis.findings)
    )
    figures = [*verdict.figures(data, counts_episodes=False), *clock_figure(data)]
    problems = diagnosis.problems if diagnosis else []
    more = [f"{len(problems) - MAX_PROBLEMS} more."] if len(problems) > MAX_PROBLEMS else []
    return markup.join(
        tag(
            ".verdict",
            status_badge(data.record.status),
            tag("h1", headline),
            tag("span.figures", " · ".join(figures)),
        ),
        tag(".notice", " ".join(["This run is not whole.", *problems[:MAX_PROBLEMS], *more]))
        if problems
        else None,
        tag(".notice.calm", " ".join(limits))
        if (limits := imported.describe_limits(data))
        else None,
    )


def finding_card(finding: Finding, is_chosen: bool = False, **attributes: object) -> Html:
    count = len(occurrence_table(finding))
    return tag(
        f".finding.{finding.severity}.{'chosen' if is_chosen else ''}",
        tag(
            ".row",
            markup.sign(finding.severity),
            tag("h3", finding_name(finding)),
            tag("span.soft.push", f"{count:,} ×") if count > 1 else None,
        ),
        tag("p", finding.summary),
        (tag("p.came-with", association.summary) for association in finding.associations),
        **attributes,
    )


def run_card(data: RunData) -> str:
    """What a Run shows as in a notebook. Its style is scoped, so that it leaves the page alone."""
    diagnosis = diagnose(data)
    content = tag(
        ".s",
        tag(".row.bar", tag("b", data.record.name), tag("span.soft", data.record.id)),
        verdict_card(data, diagnosis),
        tag(".stack.pad", map(finding_card, diagnosis.findings)) if diagnosis.findings else None,
    )
    scoped = STYLE.replace(":root, :host(.stepscope-notebook)", ":scope").replace(
        ":root", ":not(*)"
    )
    frame = "background:var(--ss-page);border-radius:8px"
    return f'<div style="{frame}"><style>@scope {{{scoped}}}</style>{content}</div>'
