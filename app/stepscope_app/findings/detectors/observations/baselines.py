"""The baseline of each image of a run, and the frames that may depart from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from stepscope import rules
from stepscope.store.decode import source_of
from stepscope.store.schema import SKETCH_POINTS, Array, Columns
from stepscope_app.data import digests
from stepscope_app.data.digests import frames_digest
from stepscope_app.data.digests.frames_digest import MEASURES
from stepscope_app.data.run_data import RunData, cached_until_refresh
from stepscope_app.findings.detectors.observations import span_tables

# A change is of the same size as another from this share of it on.
SAME_SIZE_SHARE = 0.7
# Share of an image's changes. A size that more of them have is nothing new.
RARE_SHARE = 0.05
# Share of a sketch. In a scene with more black than this, a black part may just be empty.
DARK_SHARE = 0.25
_IMAGE = ["stream", "key"]


@cached_until_refresh
def _histogram(data: RunData) -> pd.DataFrame:
    parts = data.table(digests.FRAME_HISTOGRAM)
    histogram = parts.groupby([*_IMAGE, "measure", "value"])["count"].sum().reset_index()
    groups = histogram.groupby([*_IMAGE, "measure"])["count"]
    return histogram.assign(share=groups.cumsum() / groups.transform("sum"))


@cached_until_refresh
def quantiles(data: RunData, share: float) -> pd.DataFrame:
    """Returns a quantile of each of the MEASURES (columns) for each image (rows)."""
    histogram = _histogram(data)
    return _by_measure(histogram[histogram["share"] >= share], "min")


@cached_until_refresh
def is_picture(data: RunData) -> pd.Series:
    index, images = quantiles(data, 0.5).index, data.images()
    shapes = (images.get((source_of(stream), key), {}).get("shape", []) for stream, key in index)
    pixels = [math.prod(sorted(shape)[-2:]) for shape in shapes]
    return pd.Series([count >= rules.MIN_PICTURE_PIXELS for count in pixels], index, bool)


def rich_images(data: RunData, points: float) -> pd.Index:
    """Returns the images whose sketches, unless flat, nearly all have this many detail points."""
    histogram = _histogram(data)
    details = histogram[
        (histogram["measure"] == MEASURES.index("detail"))
        & (histogram["value"] > frames_digest.MAX_DETAILS_WHEN_FLAT)
    ]
    counts = details.assign(poor=details["count"] * (details["value"] < points))
    sums = counts.groupby(_IMAGE)[["poor", "count"]].sum()
    return sums.index[sums["poor"] <= RARE_SHARE * sums["count"]]


def dark_images(data: RunData) -> pd.Index:
    black = quantiles(data, 0.15)["black"]
    return black.index[black > DARK_SHARE * SKETCH_POINTS]


def pictures(data: RunData) -> pd.Index:
    return is_picture(data).index[is_picture(data)]


def is_among(rows: pd.DataFrame, images: pd.Index) -> Array:
    is_one: Array = pd.MultiIndex.from_frame(rows[_IMAGE]).isin(images)
    return is_one


@cached_until_refresh
def usual_change(data: RunData, stream: int, key: int, at_reset: bool, suspect: int) -> float:
    """Returns what 99% of an image's changes stay within, without those as large as `suspect`."""
    histogram = _histogram(data)
    own = histogram[(histogram["stream"] == stream) & (histogram["key"] == key)]
    own = own[own["measure"] == MEASURES.index("change") + at_reset]
    large = own["value"] >= SAME_SIZE_SHARE * suspect
    rest = own[~large]
    is_common = own["count"][large].sum() > max(2, RARE_SHARE * own["count"].sum())
    if is_common or rest["count"].sum() < 3:
        return math.inf
    return float(rest["value"][rest["count"].cumsum() >= 0.99 * rest["count"].sum()].iloc[0])


def suspicious_frames(
    data: RunData, may_be_bad: Callable[[pd.DataFrame], bool]
) -> Iterator[Columns]:
    """Yields the measured frames of each segment whose maxima look bad. Others are not read."""
    for chunk in data.digested("frames"):
        if "maxima" not in chunk.derived:
            histogram = pd.DataFrame(data.digest_of(digests.FRAME_HISTOGRAM, [chunk]))
            chunk.derived["maxima"] = _by_measure(histogram, "max")
        if may_be_bad(chunk.derived["maxima"]):
            before = data.digest_before(chunk)
            yield frames_digest.measure(data.columns(chunk), before)[0]


def until_next_jump(data: RunData, onsets: pd.DataFrame) -> pd.DataFrame:
    """Stretches each onset to the next change of its size, or to the end of its episode."""
    keys, episodes = [*_IMAGE, "episode"], span_tables.image_episodes(data)
    ends = onsets[keys].merge(episodes[[*keys, "last_step", "end"]], how="left", on=keys)
    ends = ends.set_axis(onsets.index)
    later = data.table(digests.FRAME_JUMPS)[[*keys, "first_step", "previous_time", "change"]]
    pairs = onsets.reset_index(names="row").merge(later, on=keys, suffixes=("_of_onset", ""))
    is_next = pairs["first_step"] > pairs["first_step_of_onset"]
    is_next &= pairs["change"] >= SAME_SIZE_SHARE * pairs["change_of_onset"]
    jumps = pairs[is_next].groupby("row")[["first_step", "previous_time"]].min()
    ends.loc[jumps.index, "last_step"] = jumps["first_step"] - 1
    ends.loc[jumps.index, "end"] = jumps["previous_time"]
    return onsets.assign(last_step=ends["last_step"], end=ends["end"])


def _by_measure(histogram: pd.DataFrame, how: str) -> pd.DataFrame:
    values = histogram.groupby([*_IMAGE, "measure"])["value"].agg(how).unstack("measure")
    values = values.reindex(columns=np.arange(len(MEASURES)))
    return values.set_axis(list(MEASURES), axis=1).astype(float)
