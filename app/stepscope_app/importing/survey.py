"""A first reading of a file, which writes nothing: what it holds, and of which stretch of time."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType

from stepscope_app.importing.common.clock import Clock
from stepscope_app.importing.common.facts import (
    FIRST_DATED_STAMP,
    Begin,
    Episode,
    Line,
    Row,
    Skipped,
    Trouble,
)
from stepscope_app.importing.common.source import Source
from stepscope_app.importing.readers.video import clips


@dataclass(eq=False)
class Survey:
    source: Source
    format: ModuleType
    has_content: bool = False
    first_skipped: Skipped | None = None
    framework: str | None = None
    iterations: int = 0
    episodes: int = 0
    is_timed: bool = False
    origin: float = 0.0  # on the file's own clock
    end: float = 0.0

    @property
    def is_dated(self) -> bool:
        return self.origin >= FIRST_DATED_STAMP


def survey(source: Source, format: ModuleType, is_alone: bool) -> Survey:
    """A file that is compared with no other is read only until its clock is known."""
    found, clock = Survey(source, format, has_content=format is clips), Clock()
    for fact in () if format is clips else format.read(source):
        if isinstance(fact, Line):
            clock.stamp(fact.stamp)
            found.has_content |= fact.is_error or fact.stamp is not None
        elif isinstance(fact, Row):
            clock.row(fact)
            found.framework = fact.framework.name if fact.framework else found.framework
        elif isinstance(fact, Episode):
            clock.elapse(fact.elapsed)
            found.episodes += 1
        elif isinstance(fact, Begin):
            clock.begin(fact.stamp)
        elif isinstance(fact, Skipped):
            found.first_skipped = found.first_skipped or fact
        found.has_content |= isinstance(fact, Row | Episode | Trouble)
        if is_alone and found.has_content and clock.origin is not None:
            break
    found.iterations, found.is_timed = clock.iterations, clock.is_timed
    found.origin, found.end = clock.origin or 0.0, clock.now
    return found
