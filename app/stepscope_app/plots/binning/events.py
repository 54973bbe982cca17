"""Events and console lines within a viewport."""

from __future__ import annotations

import pandas as pd

from stepscope_app.data import event_tables
from stepscope_app.plots.binning.streams import env_process
from stepscope_app.plots.binning.viewport import Viewport


def events_of(viewport: Viewport) -> pd.DataFrame:
    """Returns the run's events, or those of the picked stream's env, its processes and its host."""
    events, stream = event_tables.events(viewport.data), viewport.only
    if stream is None:
        return events
    pids = [stream.process.pid, env_process(viewport.data, stream).pid]
    is_own = events["host"].eq(stream.process.host.name)
    is_own &= events["pid"].isna() | events["pid"].isin(pids)
    is_about_env = events["kind"].isin(["env_opened", "env_closed"])
    return events[is_own & (~is_about_env | events["text"].isin([stream.name, stream.group]))]


def console_of(viewport: Viewport) -> pd.DataFrame:
    """Returns the run's console lines, or those of the picked stream's host."""
    lines, stream = event_tables.console(viewport.data), viewport.only
    return lines if stream is None else lines[lines["host"] == stream.process.host.name]
