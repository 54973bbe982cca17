"""Sorts a run's long waits into those that belong to its rhythm and those that do not."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pandas as pd

from stepscope.store.schema import Array
from stepscope_app.runs import time_split
from stepscope_app.runs import timing_digest as timing
from stepscope_app.runs.data import RunData, until_refresh

WARM_UP, REGULAR, EXPLAINED, ODD = "warm-up", "regular", "explained", "odd"

# Shorter waits are not worth telling apart.
SHORTEST_SECONDS = 0.005
# Compiling and caching can take several calls.
WARM_UP_CALLS = 3
# Waits whose lengths are within this factor of each other are of one sort.
SAME_SORT_FACTOR = 2.5
# A sort is regular if this share of it comes at one interval, give or take the tolerance.
REGULAR_SHARE = 0.6
FEWEST_REGULAR = 3
TIME_TOLERANCE = 0.03
# A sort that makes up this share of all waits at its place is the program's nature.
COMMON_SHARE = 0.1
FEWEST_COMMON = 20
# A gap is explained if phases or other envs fill this share of it.
EXPLAINED_SHARE = 0.6
# At a prompt or in a notebook, a gap this long is the user thinking.
IDLE_SECONDS = 1.0


@until_refresh
def pauses(data: RunData) -> pd.DataFrame:
    """The slow rows of calls and phases, each with the `usual` wait at its place and a `sort`."""
    calls = data.part("calls", "slow")
    phases = data.part("signals", "slow")
    phases = phases[phases["place"] != timing.GC]
    phases = phases.assign(stream=0, episode=-1, step=-1, steps_before=-1)
    slow = pd.concat([calls, phases[calls.columns]], ignore_index=True)
    slow = slow[slow["seconds"] >= SHORTEST_SECONDS].sort_values("start", ignore_index=True)
    usual, waits = np.zeros(len(slow)), np.zeros(len(slow), int)
    sort = np.full(len(slow), ODD, object)
    histograms = time_split.histograms(data).groupby(["source", "place"])
    for (source, place), rows in slow.groupby(["source", "place"]).indices.items():
        histogram = histograms.get_group((source, place))
        usual[rows], waits[rows] = time_split.quantile(histogram, 0.5), histogram["count"].sum()
        sort[rows] = _sorts(slow.iloc[rows], histogram, int(place))
    slow = slow.assign(usual=usual, waits=waits, sort=sort, end=slow["start"] + slow["seconds"])
    is_open_gap = slow["place"].isin(timing.GAPS) & (slow["sort"] == ODD)
    for source, gaps in slow[is_open_gap].groupby("source"):
        slow.loc[gaps.index[_is_explained(data, int(source), gaps)], "sort"] = EXPLAINED
    for frozen in data.record.events("frozen"):
        slow.loc[
            (slow["start"] < frozen["time"] + 1) & (slow["end"] > frozen["time"] + 2), "sort"
        ] = EXPLAINED
    return slow


def _sorts(slow: pd.DataFrame, histogram: pd.DataFrame, place: int) -> Array:
    seconds, nth = slow["seconds"].to_numpy(), slow["nth"].to_numpy()
    sort = np.full(len(slow), ODD, object)
    lengths, counts = (
        timing.bucket_seconds(histogram["bucket"].to_numpy()),
        histogram["count"].to_numpy(),
    )
    order = np.argsort(seconds)
    breaks = np.flatnonzero(seconds[order][1:] > SAME_SORT_FACTOR * seconds[order][:-1]) + 1
    for members in np.split(order, breaks):
        members = np.sort(members)
        typical = float(np.median(seconds[members]))
        alike = counts[(lengths >= typical / 1.5) & (lengths <= typical * SAME_SORT_FACTOR)].sum()
        is_common = alike >= max(FEWEST_COMMON, COMMON_SHARE * counts.sum())
        # Only the longest of very many are kept one by one, which hides their beat.
        is_countless = alike > 2 * len(members) and alike > timing.MOST_SLOW_ROWS
        is_alike = seconds[members] <= typical * SAME_SORT_FACTOR * 2
        sort[members[is_alike & (is_common or is_countless or _on_a_beat(slow.iloc[members]))]] = (
            REGULAR
        )
    is_call = place in (timing.STEP, timing.RENDER, timing.GAP)
    is_leading = np.cumprod(np.diff(nth, prepend=-1) == 1).astype(bool) & (len(slow) < counts.sum())
    sort[(nth < (WARM_UP_CALLS if is_call else 1)) | is_leading] = WARM_UP
    return sort


def _on_a_beat(slow: pd.DataFrame) -> Array:
    """Which waits come at an even interval: of calls, of episodes, or of time."""
    found = np.zeros(len(slow), bool)
    if len(slow) < FEWEST_REGULAR:
        return found
    clocks = [(slow["nth"], 0.0), (slow["start"], TIME_TOLERANCE)]
    if (slow["steps_before"] >= 0).all():
        clocks.append((slow["steps_before"], 0.0))
        if slow["step"].nunique() == 1 and slow["step"].iloc[0] <= 1:
            clocks.append((slow["episode"], 0.0))
    for clock, tolerance in clocks:
        beats = _partners(np.asarray(clock, float), tolerance)
        # Three moments are evenly spaced by chance too often; three counts of steps are not.
        if beats.sum() >= max(FEWEST_REGULAR + bool(tolerance), REGULAR_SHARE * len(slow)):
            found |= beats
    return found


def _partners(positions: Array, tolerance: float) -> Array:
    intervals = np.diff(positions)
    period = np.median(intervals) if tolerance else Counter(intervals.tolist()).most_common(1)[0][0]
    if (
        period <= (0 if tolerance else 1)
        or (np.abs(intervals - period) <= tolerance * period).sum() < 2
    ):
        return np.zeros(len(positions), bool)
    slack = tolerance * period
    has_partner = np.zeros(len(positions), bool)
    for wanted in (positions - period, positions + period):
        has_partner |= np.searchsorted(positions, wanted + slack, "right") > np.searchsorted(
            positions, wanted - slack
        )
    return has_partner


def _is_explained(data: RunData, source: int, gaps: pd.DataFrame) -> Array:
    """Whether phases, or calls to other envs of the process, fill each gap."""
    process = data.stream(source).process
    starts, ends = gaps["start"].to_numpy(), gaps["end"].to_numpy()
    own = [other for other, (_, by) in data.writers().items() if by is process and other != source]
    filled = np.zeros(len(gaps))
    for table in ("signals", "calls"):
        bins, slow = data.part(table, "bins"), data.part(table, "slow")
        slow = slow.assign(end=slow["start"] + slow["seconds"], total=slow["seconds"])
        for rows in (bins, slow):
            rows = rows[rows["source"].isin(own) & (rows["place"] != timing.GC)].sort_values(
                "start"
            )
            first = np.searchsorted(rows["start"], starts - 1e-6)
            last = np.searchsorted(rows["start"], ends)
            for gap in np.flatnonzero(last > first):
                inside = rows.iloc[first[gap] : last[gap]]
                is_whole = inside["end"].to_numpy() <= ends[gap] + 1e-6
                filled[gap] = max(filled[gap], inside["total"].to_numpy()[is_whole].sum())
    explained: Array = filled >= EXPLAINED_SHARE * (ends - starts)
    # A mark says that the program knew what it was doing.
    marks = np.array(
        [mark["time"] for mark in data.record.events("mark") if mark["process"] is process]
    )
    explained |= np.searchsorted(marks, ends) > np.searchsorted(marks, starts)
    if process.is_interactive:
        explained |= ends - starts >= IDLE_SECONDS
    return explained
