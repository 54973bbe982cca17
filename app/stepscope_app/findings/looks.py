"""How each image of a run usually looks, and the frames that may not look like that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from stepscope.store.decode import source_of
from stepscope.store.schema import Columns
from stepscope_app.runs import frames_digest
from stepscope_app.runs.data import RunData, until_refresh
from stepscope_app.runs.frames_digest import MEASURES

# Pixels. In a smaller image each pixel is a cell of a grid, and unlike its neighbours by nature.
SMALLEST_PICTURE = 24 * 24
_IMAGE = ["stream", "key"]


@until_refresh
def _histogram(data: RunData) -> pd.DataFrame:
    counts = data.part("frames", "histogram").groupby([*_IMAGE, "measure", "value"])["count"].sum()
    histogram = counts.reset_index()
    groups = histogram.groupby([*_IMAGE, "measure"])["count"]
    return histogram.assign(share=groups.cumsum() / groups.transform("sum"))


def quantiles(data: RunData, share: float) -> pd.DataFrame:
    """A row for each image and a column for each of the MEASURES."""
    histogram = _histogram(data)
    return _by_measure(histogram[histogram["share"] >= share], "min")


def is_picture(data: RunData) -> pd.Series:
    index = quantiles(data, 0.5).index
    shapes = (
        data.images().get((source_of(stream), key), {}).get("shape", []) for stream, key in index
    )
    return pd.Series(
        [math.prod(sorted(shape)[-2:]) >= SMALLEST_PICTURE for shape in shapes], index, bool
    )


def usual_change(data: RunData, stream: int, key: int, at_reset: bool, apart_from: int) -> float:
    """What 99% of an image's changes stay within, leaving out those as large as the one in doubt."""
    histogram = _histogram(data)
    own = histogram[(histogram["stream"] == stream) & (histogram["key"] == key)]
    own = own[own["measure"] == MEASURES.index("change") + at_reset]
    large = own["value"] >= 0.7 * apart_from
    rest = own[~large]
    if own["count"][large].sum() > max(2, 0.05 * own["count"].sum()) or rest["count"].sum() < 3:
        return math.inf
    return float(rest["value"][rest["count"].cumsum() >= 0.99 * rest["count"].sum()].iloc[0])


def suspicious_frames(
    data: RunData, may_be_bad: Callable[[pd.DataFrame], bool]
) -> Iterator[Columns]:
    """The measured frames of each segment whose largest measures look bad. Others are not read."""
    chunks = data.digested("frames")
    for position, chunk in enumerate(chunks):
        assert chunk.digest is not None
        if "maxima" not in chunk.derived:
            chunk.derived["maxima"] = _by_measure(pd.DataFrame(chunk.digest["histogram"]), "max")
        if may_be_bad(chunk.derived["maxima"]):
            before = data.digest_before(chunk, chunks[:position])
            yield frames_digest.measure(data.columns(chunk), before)[0]


def until_next_jump(
    abrupt: pd.DataFrame, onsets: pd.DataFrame, episodes: pd.DataFrame
) -> pd.DataFrame:
    """Stretches each onset to the next change of its size, or to the end of its episode."""
    keys = [*_IMAGE, "episode"]
    stretched = onsets.drop(columns=["last_step", "end"]).merge(
        episodes[[*keys, "last_step", "end"]], on=keys
    )
    for row in stretched.itertuples():
        same = (abrupt[keys] == [row.stream, row.key, row.episode]).all(axis=1)
        later = abrupt[
            same & (abrupt["start"] > row.start) & (abrupt["change"] >= 0.7 * row.change)
        ]
        if len(later):
            stretched.loc[row.Index, "last_step"] = later["first_step"].iloc[0] - 1
            stretched.loc[row.Index, "end"] = later["previous_time"].iloc[0]
    return stretched


def _by_measure(histogram: pd.DataFrame, how: str) -> pd.DataFrame:
    values = histogram.groupby([*_IMAGE, "measure"])["value"].agg(how).unstack("measure")
    return (
        values.reindex(columns=np.arange(len(MEASURES)))
        .set_axis(list(MEASURES), axis=1)
        .astype(float)
    )
