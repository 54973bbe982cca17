"""Console lines, within a disk budget: the first part of a run is kept, and the latest parts."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Iterable
from pathlib import Path

from stepscope import settings
from stepscope.store.events import Event, EventLog, EventTail
from stepscope.store.layout import CONSOLE_FOLDER, Host, host_folders

DEFAULT_BUDGET_MB = 32
# Characters. The rest of a line is not kept.
MAX_LINE_CHARS = 4000
_MAX_DUMP_LINES = 500
_PARTS = 16
_KEPT_FIRST_PARTS = 4
_STAMP = re.compile(rb'"at":(\d+)')


class ConsoleWriter:
    def __init__(self, host: Host, writer_id: int) -> None:
        self._folder = host.subfolder(CONSOLE_FOLDER)
        self._writer_id = writer_id
        self._part_bytes = settings.budget_bytes(settings.CONSOLE_MB, DEFAULT_BUDGET_MB) // _PARTS
        self._part = -1
        self._room = 0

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
        self._room -= self._log.write("line", at, channel=channel, text=text)

    def _path(self, part: int) -> Path:
        return self._folder / f"{self._writer_id}-{part:08d}.jsonl"


def first_mention(run: Path, text: str) -> float | None:
    """The Unix time of a run's first line that holds the text, found without parsing the rest."""
    wanted, times = json.dumps(text)[1:-1].encode(), []
    for host in map(Host.read, host_folders(run)):
        for path in sorted((host.folder / CONSOLE_FOLDER).glob("*.jsonl")):
            content = path.read_bytes()
            if (found := content.find(wanted)) >= 0:
                stamp = _STAMP.search(content, content.rfind(b"\n", 0, found) + 1, found)
                times += [host.unix_seconds(int(stamp[1]))] if stamp else []
                break
    return min(times, default=None)


def last_words(lines: list[Event], host: Host, since: float, until: float, count: int) -> list[str]:
    """A fault handler's dump is the stack, and left out."""
    said = [one["text"] for one in lines if one["host"] == host and since <= one["time"] <= until]
    recent = said[-count - _MAX_DUMP_LINES :]
    dumps = [index for index, text in enumerate(recent) if text.startswith("Fatal Python error")]
    return recent[: dumps[-1] if dumps else None][-count:]


class RunConsole:
    """The lines of all hosts, in order of time."""

    def __init__(self) -> None:
        self.lines: list[Event] = []
        self._readers: dict[Path, _HostConsole] = {}

    def refresh(self, hosts: Iterable[Host]) -> None:
        has_changed = False
        for host in hosts:
            if host.folder not in self._readers:
                self._readers[host.folder] = _HostConsole(host)
            has_changed |= self._readers[host.folder].refresh()
        if has_changed:
            lines = (line for reader in self._readers.values() for line in reader.lines())
            self.lines = sorted(lines, key=operator.itemgetter("time"))

    @property
    def tails(self) -> list[EventTail]:
        return [tail for reader in self._readers.values() for tail in reader.tails.values()]

    @property
    def has_dropped_lines(self) -> bool:
        return any(reader.has_dropped_lines for reader in self._readers.values())


class _HostConsole:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._folder = host.folder / CONSOLE_FOLDER
        self.tails: dict[Path, EventTail] = {}
        self._lines: dict[Path, list[Event]] = {}

    def refresh(self) -> bool:
        """Whether there are new lines."""
        paths = sorted(self._folder.glob("*.jsonl"))
        self.tails = {path: self.tails.get(path) or EventTail(path) for path in paths}
        self._lines = {path: self._lines.get(path, []) for path in paths}
        has_changed = False
        for path, tail in self.tails.items():
            for line in tail.read():
                if line["event"] == "line":
                    line.update(time=self._host.unix_seconds(line["at"]), host=self._host)
                    self._lines[path].append(line)
                    has_changed = True
        return has_changed

    def lines(self) -> list[Event]:
        return [line for lines in self._lines.values() for line in lines]

    @property
    def has_dropped_lines(self) -> bool:
        """Whether the budget forced out a middle part."""
        names = {path.name for path in self.tails}
        parts = (name[: -len(".jsonl")].rpartition("-") for name in names)
        return any(
            part.isdigit() and int(part) > 0 and f"{writer}-{int(part) - 1:08d}.jsonl" not in names
            for writer, _, part in parts
        )
