"""Which streams the views list, and which findings they treat as faults."""

from __future__ import annotations

from stepscope.runinfo.streams import Stream
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.common.model import INFO, Finding


def visible_streams(data: RunData) -> list[Stream]:
    """Returns the streams that have episodes of their own: no inner watches, and no batches."""
    return [one for one in data.record.streams.values() if not (one.is_hidden or one.is_batch)]


def is_fault(finding: Finding) -> bool:
    """Returns whether the finding is an error or a warning, and not only a note."""
    return finding.severity != INFO
