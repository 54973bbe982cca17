"""Console lines, within a disk budget: the first part of a run is kept, and the latest parts."""

from __future__ import annotations

import collections
import functools
import json
import operator
import os
import re
from collections.abc import Iterable
from pathlib import Path

from stepscope import settings
from stepscope.redaction import LineFilter
from stepscope.secret_rules import known_values
from stepscope.store.events import Event, EventLog, EventTail
from stepscope.store.layout import CONSOLE_FOLDER, MANIFEST_FILE, Host, host_folders, read_json

DEFAULT_BUDGET_MB = 32
# Characters. The rest of a line is not kept.
MAX_LINE_CHARS = 4000
_PARTS = 16
_KEPT_FIRST_PARTS = 4
_STAMP = re.compile(rb'"at":(\d+)')


class ConsoleWriter:
    """Stores lines without their secrets. `share` is its part of the console's budget."""

    def __init__(self, host: Host, writer_id: int, share: float = 1.0) -> None:
        self._path = functools.partial(_part_path, host.subfolder(CONSOLE_FOLDER), writer_id)
        budget = settings.budget_bytes(settings.CONSOLE_MB, DEFAULT_BUDGET_MB)
        self._part_bytes = int(budget * share) // _PARTS
        self._part = -1
        self._room = 0
        # The lines of one channel may come between those of a key on the other.
        self._filters: dict[str, LineFilter] = collections.defaultdict(LineFilter)
        _learn_scripts_dotenv(host)

    def write(self, at: int, channel: str, text: str) -> None:
        if self._part_bytes <= 0:
            return
        if self._room <= 0:
            self._part += 1
            self._log, self._room = EventLog(self._path(self._part)), self._part_bytes
            # One part of the budget is spare, for the lines that run over the end of theirs.
            oldest = self._part - (_PARTS - 1 - _KEPT_FIRST_PARTS)
            if oldest >= _KEPT_FIRST_PARTS:
                self._path(oldest).unlink(missing_ok=True)
        text = self._filters[channel].hide(text)[:MAX_LINE_CHARS]
        self._room -= self._log.write_line(at, channel, text)


def _learn_scripts_dotenv(host: Host) -> None:
    """Learns the secrets of the `.env` beside the run's script, where python-dotenv looks first."""
    command = (read_json(host.folder.parent.parent / MANIFEST_FILE) or {}).get("command")
    words = command if isinstance(command, list) else []
    if script := next((word for word in map(str, words) if word.endswith(".py")), None):
        known_values.add_dotenv(os.path.dirname(script))


def first_mention(run: Path, text: str) -> float | None:
    """Returns the Unix time of the first line that holds the text, without parsing the rest."""
    wanted, times = json.dumps(text)[1:-1].encode(), []
    for host in map(Host.read, host_folders(run)):
        for path in _parts_of(host):
            content = path.read_bytes()
            if (found := content.find(wanted)) >= 0:
                stamp = _STAMP.search(content, content.rfind(b"\n", 0, found) + 1, found)
                times += [host.unix_seconds(int(stamp[1]))] if stamp else []
                break
    return min(times, default=None)


class RunConsole:
    """Reads the console lines of all hosts, in order of time."""

    def __init__(self) -> None:
        self.lines: list[Event] = []
        self.tails: dict[Path, EventTail] = {}
        self._lines_of_part: dict[Path, list[Event]] = {}

    def refresh(self, hosts: Iterable[Host]) -> None:
        parts = {path: host for host in hosts for path in _parts_of(host)}
        self.tails = {path: self.tails.get(path) or EventTail(path) for path in parts}
        self._lines_of_part = {path: self._lines_of_part.get(path, []) for path in parts}
        has_changed = False
        for path, host in parts.items():
            for line in self.tails[path].read():
                if line["event"] == "line":
                    line.update(time=host.unix_seconds(line["at"]), host=host)
                    self._lines_of_part[path].append(line)
                    has_changed = True
        if has_changed:
            lines = (line for part in self._lines_of_part.values() for line in part)
            self.lines = sorted(lines, key=operator.itemgetter("time"))

    @property
    def has_dropped_lines(self) -> bool:
        """Whether the budget forced out a middle part."""
        parts = ((path.parent, *path.stem.rpartition("-")) for path in self.tails)
        return any(
            _part_path(folder, writer, int(part) - 1) not in self.tails
            for folder, writer, _, part in parts
            if part.isdigit() and int(part) > 0
        )


def _part_path(folder: Path, writer: int | str, part: int) -> Path:
    return folder / f"{writer}-{part:08d}.jsonl"


def _parts_of(host: Host) -> list[Path]:
    return sorted((host.folder / CONSOLE_FOLDER).glob("*.jsonl"))
