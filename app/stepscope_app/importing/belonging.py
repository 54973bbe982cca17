"""Decides which files are of one training run: those near each other that nothing sets apart."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict

from stepscope_app.importing.readers.console import console
from stepscope_app.importing.readers.video import clips
from stepscope_app.importing.survey import Survey

# Files of one run begin and end at slightly different times.
SLACK_SECONDS = 600
# A console's times are local ones, and the zone that they were written in is seldom known.
ZONE_SECONDS = 14 * 3600
_CHANNEL = re.compile(r"(std)?(out(put)?|err(or)?)", re.IGNORECASE)

Group = list[Survey]


def runs_among(surveys: list[Survey], depth: int = 0) -> list[Group]:
    """Folders are joined from the inside out, by the parts of their files' names."""
    direct: Group = []
    folders: dict[str, Group] = defaultdict(list)
    for one in surveys:
        parts = one.source.name.split("/")
        (direct if len(parts) == depth + 1 else folders[parts[depth]]).append(one)
    videos = [one for one in direct if one.format is clips]
    groups = [[one] for one in direct if one.format is not clips]
    if videos:
        groups.append(videos)
    inner = [group for files in folders.values() for group in runs_among(files, depth + 1)]
    everything = _joined(groups) + inner
    is_one = all(_fit(*pair) for pair in itertools.combinations(everything, 2))
    return [list(itertools.chain(*everything))] if everything and is_one else everything


def _joined(groups: list[Group]) -> list[Group]:
    """Of the files in one folder, each goes with the one run that it can belong to."""
    joined: list[Group] = []
    for group in sorted(groups, key=lambda group: (not group[0].iterations, not group[0].is_dated)):
        fitting = [run for run in joined if _fit(run, group)]
        if len(fitting) == 1:
            fitting[0].extend(group)
        else:
            joined.append(group)
    return joined


def _fit(first: Group, second: Group) -> bool:
    ours, theirs = ([one for one in group if one.format is not clips] for group in (first, second))
    return not any(_conflict(one, other) for one in ours for other in theirs)


def _conflict(one: Survey, other: Survey) -> bool:
    are_dated = one.is_dated and other.is_dated
    slack = ZONE_SECONDS if (one.format is console) != (other.format is console) else SLACK_SECONDS
    if are_dated and max(one.origin, other.origin) > min(one.end, other.end) + slack:
        return True
    if one.iterations and other.iterations:
        return one.format is other.format or one.framework != other.framework
    if one.format is console and other.format is console:
        names = {_CHANNEL.sub("", log.source.name) for log in (one, other)}
        return len(names) > 1
    return bool(one.episodes and other.episodes) and one.source.path.name == other.source.path.name
