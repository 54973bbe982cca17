"""What a run can have. A recorded run has more than one that was imported from logs."""

from __future__ import annotations

import enum

from stepscope.runinfo.record import RunRecord


class Has(enum.Flag):
    """What a run contains. Ask with `data.has`; a detector declares it with `@needs`."""

    NOTHING = 0
    STEPS = enum.auto()  # each call, with its time on the run's clock and how it ended its episode
    ITERATIONS = enum.auto()  # in their place, the times of whole iterations or episodes
    RESOURCES = enum.auto()  # the monitor's view: hosts, every process, and their samples
    CLOCK = enum.auto()  # times in seconds, not the numbers of a file's lines


def contents_of(record: RunRecord) -> Has:
    if record.imported is None:
        return Has.STEPS | Has.RESOURCES | Has.CLOCK
    return Has.ITERATIONS | (Has.CLOCK if record.imported.is_timed else Has.NOTHING)
