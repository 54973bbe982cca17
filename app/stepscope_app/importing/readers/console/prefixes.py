"""Splits from a line what was put before it: quoting, the name of its process, and its stamp."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from stepscope_app.importing.readers.console.screen import BAR
from stepscope_app.importing.readers.console.stamps import GLUED_STAMP, STAMP


class Speaker(NamedTuple):
    """The process that printed a line."""

    label: str | None = None
    pid: int | None = None


MAIN = Speaker()

_MARGIN = re.compile(
    r"(?:\s*+>++ ?)*+"
    r"(?:\s*+(?:\((?:(?P<actor>[^\s]{1,80}) )?pid=(?P<pid>\d{1,9})(?:, ip=[^)]{1,50})?\)"
    r"|\[(?:rank|default)(?P<rank>\d{1,6})\]:) ?)*+"
)
_REPEATS = " [repeated "


def split(text: str) -> tuple[Speaker, re.Match[str] | None, str]:
    """The rest keeps its indentation."""
    speaker, rest = _without_margin(text)
    stamp = STAMP.match(rest)
    if stamp is None and "%" in rest and (bar := BAR.search(rest)):
        stamp = GLUED_STAMP.search(rest, bar.end())
        stamp = stamp and STAMP.match(rest, stamp.start())
    if stamp is not None:
        inner, rest = _without_margin(rest[stamp.end() :])
        speaker = speaker if inner is MAIN else inner
    return speaker, stamp, rest


def _without_margin(text: str) -> tuple[Speaker, str]:
    margin = _MARGIN.match(text)
    if margin is None or not margin.end():
        return MAIN, text
    rest = text[margin.end() :]
    if _REPEATS in rest and " across cluster]" in rest:  # Ray's count of like lines
        rest = rest.partition(_REPEATS)[0]
    return _speaker(*margin.groups()), rest


@functools.lru_cache(maxsize=1024)
def _speaker(actor: str | None, pid: str | None, rank: str | None) -> Speaker:
    if pid is not None:
        return Speaker(actor or "worker", int(pid))
    return MAIN if rank is None else Speaker(f"rank {int(rank)}")
