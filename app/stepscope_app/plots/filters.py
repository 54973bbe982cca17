"""Which streams the views list."""

from __future__ import annotations

from stepscope.runinfo.streams import Stream
from stepscope_app.data.run_data import RunData


def visible_streams(data: RunData) -> list[Stream]:
    """Returns the streams that have episodes of their own: no inner watches, and no batches."""
    return [one for one in data.record.streams.values() if not (one.is_hidden or one.is_batch)]
