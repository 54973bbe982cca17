"""The indented block of YAML that Ray Tune prints for each result of a trial."""

from __future__ import annotations

import re

from stepscope_app.importing.common import frameworks, numbers
from stepscope_app.importing.common.facts import Row, Skipped
from stepscope_app.importing.readers.console.console_tables import MAX_VALUES

HEADING = re.compile(r"\s*+Result for (\S{1,200}):$")
MAX_LEVELS = 20
# The block's `date` is on the clock of the lines around it, and its `timestamp` is not.
_NOT_MEASURED = ("config/", "hist_stats/", "timestamp")
_ENTRY = re.compile(r"([\w./-]{1,120}):(?: (.*))?")


class ResultBlock:
    def __init__(self, number: int, heading: re.Match[str]) -> None:
        self.trial = heading[1]
        self.date = ""
        self._first_line = number
        self._values: dict[str, float] = {}
        self._sections = [(_indent(heading[0]), "")]

    def feed(self, text: str, is_whole: bool) -> bool:
        """Whether the line is part of the block."""
        if not text:
            return "training_iteration" not in self._values
        indent = _indent(text)
        if indent <= self._sections[0][0]:
            return False
        if is_whole and (entry := _ENTRY.fullmatch(text, indent)):
            while self._sections[-1][0] >= indent:
                self._sections.pop()
            name, cell = self._sections[-1][1] + entry[1], entry[2]
            if cell is None and len(self._sections) < MAX_LEVELS:
                self._sections.append((indent, f"{name}/"))
            elif name == "date":
                self.date = cell or ""
            elif cell and not name.startswith(_NOT_MEASURED) and len(self._values) < MAX_VALUES:
                value = numbers.to_number(cell.replace(".nan", "nan").replace(".inf", "inf"), ".")
                if value is not None:
                    self._values.setdefault(name, value)
        return True

    def finish(self, stamp: float | None) -> Row | Skipped:
        if "training_iteration" not in self._values:
            return Skipped(self._first_line, "its result is cut short or has lost its indentation")
        return Row(self._values, frameworks.identify(self._values), stamp)


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
