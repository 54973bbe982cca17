"""What a reader finds in a file, in the file's order. It says only what the file does."""

from __future__ import annotations

from typing import NamedTuple

from stepscope_app.importing.common.frameworks import Framework

# A `stamp` is Unix seconds. One below this has no date or no year, and only its differences count.
FIRST_DATED_STAMP = 1e8


class Line(NamedTuple):
    """A console line, as a terminal would have shown it."""

    number: int
    text: str
    stamp: float | None = None
    is_error: bool = False  # Such lines are kept when a long log's middle is not.


class Row(NamedTuple):
    """Numbers that were logged together, under the file's own names for them."""

    values: dict[str, float]
    framework: Framework | None
    stamp: float | None = None
    is_iteration: bool = True
    steps: int | None = None  # the count so far, where no column has it


class Episode(NamedTuple):
    elapsed: float  # at its end, since the latest `Begin`
    length: int
    reward: float
    extras: dict[str, float]


class Begin(NamedTuple):
    """The program began, or began again."""

    stamp: float | None


class Trouble(NamedTuple):
    """A traceback, a dump or a note of a death. It comes after its own lines."""

    kind: str  # "exception", "thread" (an exception there), "crash", "exit" or "hang"
    first_line: int
    stack: str = ""
    type: str = ""  # of an exception, without its module
    message: str = ""
    code: int | None = None  # as `subprocess` gives it: negative for a signal
    is_out_of_memory: bool = False
    worker: str | None = None  # the label of another process than the main one
    pid: int | None = None


class Skipped(NamedTuple):
    """A row that could not be read."""

    line: int
    reason: str


class Note(NamedTuple):
    """A sentence for the user on how the file was read."""

    text: str


Fact = Line | Row | Episode | Begin | Trouble | Skipped | Note
