"""The tables that frameworks print after each iteration: boxed, ruled, or under a heading."""

from __future__ import annotations

import re

from stepscope_app.importing.common import frameworks, numbers
from stepscope_app.importing.common.facts import Row, Skipped

MAX_VALUES = 5000
MAX_NAME = 120
MIN_RULE = 8
# Other threads and processes print into the middle of a table.
MAX_STRAY_LINES = 20

_HEADING = re.compile(r"---- ?Iteration (\d{1,15}) ?-+$", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d{1,6}):)?(\d{1,9}):(\d\d(?:[.,]\d+)?)")
# rl-teacher's tables have no closing rule, but their last value has a fixed shape.
_LAST_NAME = "total time"
_WHOLE_TIME = re.compile(r"\d+:\d\d\.\d|\d+\.\d\d")
_ENDS_OF_VALUES = frozenset("0123456789nNfF")
_RULE_MARKS = "-─╭╮╰╯ \t"


class Table:
    """The table that one process is printing."""

    def __init__(self) -> None:
        self._begin(is_open=False)

    def feed(
        self, number: int, text: str, stamp: float | None, is_whole: bool
    ) -> Row | Skipped | None:
        """Returns the table that this line ends or breaks off."""
        text = text.strip()
        if not text:
            return None
        if text[-1] in _RULE_MARKS:
            if heading := _HEADING.search(text):
                cut = self.finish()
                self._begin(is_open=True)
                self._add(number, "Iteration", float(heading[1]), stamp)
                return cut
            if len(text) - len(text.rstrip(_RULE_MARKS)) >= MIN_RULE:
                return self._rule(stamp)
        elif text[-1] == "|":
            if len(cells := text.rsplit("|", 3)) >= 3:
                return self._boxed(number, cells[-3], cells[-2], stamp)
        elif (text := text.strip("│ ")) and text[-1] in _ENDS_OF_VALUES:
            *names, cell = text.rpartition("| ")[2].rsplit(None, 1)
            value = _number(cell) if names and (self._is_open or len(names[0]) < 50) else None
            if value is not None and len(names[0]) <= MAX_NAME:
                name = names[0].strip().rstrip(":")
                is_last = name.lower() == _LAST_NAME
                if not (is_whole or (is_last and _WHOLE_TIME.fullmatch(cell))):
                    return None
                cut = self._add(number, name, value, stamp)
                return cut or (self.finish() if is_last else None)
        self._strays += 1
        most_strays = MAX_STRAY_LINES if self._is_open else 0
        if self._strays > most_strays and (self._values or self._is_open):
            return self.finish()
        return None

    def finish(self, is_closed: bool = False) -> Row | Skipped | None:
        values, first_line, stamp = self._values, self._first_line, self._stamp
        is_whole, is_boxed = is_closed and self._is_open, self._is_boxed
        is_table = self._is_open or is_closed or len(values) > 2
        self._begin(is_open=False)
        if not (values and is_table):
            return None
        framework = frameworks.identify(values)
        if framework is None:
            return Row(values, None, stamp, is_iteration=False) if is_whole and is_boxed else None
        roles = framework.meanings(values).keys()
        # Without its time, a part of an iteration would be taken for all of it.
        if not (is_whole or (roles & {"elapsed", "duration"} and roles - {"elapsed", "duration"})):
            return Skipped(first_line, "its table is cut short")
        # An evaluation's table has the steps so far, and none of these.
        is_iteration = bool(roles & {"iteration", "elapsed", "duration", "beat"})
        return Row(values, framework, stamp, is_iteration)

    def _begin(self, is_open: bool) -> None:
        self._is_open = is_open  # whether its beginning was seen
        self._values: dict[str, float] = {}
        self._first_line = self._strays = 0
        self._stamp: float | None = None
        self._section = ""
        self._is_boxed = self._is_squeezed = False

    def _rule(self, stamp: float | None) -> Row | Skipped | None:
        """Opening and closing rules look alike, and an excerpt may begin with either."""
        self._stamp = self._stamp if stamp is None else stamp
        was_open, table = self._is_open, self.finish(is_closed=True)
        self._is_open = table is None or (isinstance(table, Skipped) and was_open)
        return table

    def _boxed(self, number: int, key: str, cell: str, stamp: float | None) -> Row | Skipped | None:
        name, cut = key.strip(), None
        if name.endswith("/") and not cell.strip():
            self._section, self._is_squeezed = name, len(cell) <= 1
        elif (value := _number(cell.strip())) is not None and 0 < len(name) <= MAX_NAME:
            is_in_section = self._is_squeezed or key[:2].isspace()
            name = self._section + name if is_in_section else name
            # Two long names may have been shortened to the same.
            if not (name.endswith("...") and name in self._values):
                cut = self._add(number, name, value, stamp)
        self._is_boxed, self._strays = True, 0
        return cut

    def _add(
        self, number: int, name: str, value: float, stamp: float | None
    ) -> Row | Skipped | None:
        cut = self.finish() if name in self._values or len(self._values) >= MAX_VALUES else None
        self._first_line = self._first_line or number
        self._values[name], self._strays = value, 0
        self._stamp = self._stamp if stamp is None else stamp
        return cut


def _number(cell: str) -> float | None:
    value = numbers.to_number(cell, ".")
    if value is None and (duration := _DURATION.fullmatch(cell)):
        hours, minutes, seconds = duration.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
    return numbers.to_number(cell, ",") if value is None and "," in cell else value
