"""Rare events, one JSON object a line. Secrets are hidden both on writing and on reading."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from stepscope import system
from stepscope.descriptors import OwnFile
from stepscope.redaction import LineFilter, without_secrets

EVENTS_FILE = "events.jsonl"

Event = dict[str, Any]


def id_of_name(text: str) -> int:
    """Returns the id of a phase or logged value: the same in every process, and 63 bits wide."""
    return xxh3_64_intdigest(text.encode(errors="replace")) >> 1


class EventLog:
    """Appends events, each in one write, so threads need no lock and a kill loses nothing."""

    def __init__(self, path: Path) -> None:
        self._file = OwnFile.to_append(path)

    def write(self, event: str, at: Any = None, **fields: object) -> int:
        content = {"event": event, "at": system.now() if at is None else at}
        return self._append(_encode({**content, **_fields_without_secrets(fields)}))

    def write_line(self, at: int, channel: str, text: str) -> int:
        """Writes a console line, whose secrets the caller has hidden. A run may have millions."""
        fields = f'"at":{at:d},"channel":{_encode(channel)},"text":{_encode(text)}'
        return self._append(f'{{"event":"line",{fields}}}')

    def _append(self, line: str) -> int:
        return os.write(self._file.fileno(), line.encode() + b"\n")


_encode = json.JSONEncoder(
    separators=(",", ":"), default=lambda value: without_secrets(str(value))
).encode


def _fields_without_secrets(fields: Event) -> Event:
    # One by one, since these names are ours: the `key` of an observation is no secret.
    return {name: without_secrets(value) for name, value in fields.items()}


class EventTail:
    """Reads what was added to an event file since the last call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged_lines = 0
        self.ends_mid_line = False
        self._position = 0
        self._console_filter = LineFilter()

    @property
    def is_empty(self) -> bool:
        """Whether `read` has found nothing yet, not even a damaged line."""
        return not (self._position or self.ends_mid_line)

    def read(self) -> list[Event]:
        try:
            if os.stat(self.path).st_size <= self._position:
                return []
            with open(self.path, "rb") as file:
                file.seek(self._position)
                data = file.read()
        except FileNotFoundError:
            return []
        complete, newline, rest = data.rpartition(b"\n")
        self._position += len(complete) + len(newline)
        self.ends_mid_line = bool(rest)
        parsed = [_parse(line) for line in complete.split(b"\n") if line]
        self.damaged_lines += parsed.count(None)
        events = [event for event in parsed if event is not None]
        self._hide_console_secrets([event for event in events if event["event"] == "line"])
        return [
            event if event["event"] == "line" else _fields_without_secrets(event)
            for event in events
        ]

    def _hide_console_secrets(self, lines: list[Event]) -> None:
        """Searches the lines as one text, which is several times faster than one at a time."""
        shown = "\n".join([line["text"] for line in lines])
        if lines and (hidden := self._console_filter.hide(shown)) != shown:
            texts = iter(hidden.split("\n"))
            for line in lines:
                line["text"] = "\n".join(itertools.islice(texts, line["text"].count("\n") + 1))


_NUMBER = (int, float)
# What readers rely on. A line that lacks any of it is damaged.
_REQUIRED: dict[str, dict[str, Any]] = {
    "started": {"pid": int, "birth": (int, type(None)), "role": str},
    "seen": {"pid": int, "birth": int},
    "ended": {"pid": int, "birth": (int, type(None)), "code": (int, type(None))},
    "child_exit": {"pid": int, "code": int},
    "finished": {"status": str},
    "exception": {"type": str, "message": str, "traceback": str, "where": str},
    "source": {"source": int, "name": str, "members": (int, type(None)), "workers": list},
    "source_closed": {"source": int},
    "covered": {"source": int, "by": int},
    "image": {"source": int, "key": int, "name": str},
    "observation": {"stream": int, "problem": str, "key": str, "detail": str},
    "origin": {"stream": int, "kind": str, "in_env": bool, "wrappers": list},
    "name": {"id": int, "text": str},
    "function": {"id": int, "name": str, "file": str},
    "env_files": {"files": list},
    "phase_lines": {"name": str, "file": str, "first": int, "last": int},
    "tape": {"source": int, "recipes": list, "members": list},
    "action_layout": {"source": int, "number": int, "dtype": str, "shape": list},
    "bad_action": {"stream": int, "episode": int, "step": int},
    "restart": {
        "source": int,
        "reason": str,
        "detail": str,
        "bad_steps": int,
        "stack": str,
        "episode": int,
        "step": int,
        "waited": _NUMBER,
    },
    "repaired": {"seconds": _NUMBER, "new_envs": int},
    "notifier": {"channel": str, "identity": list},
    "alerted": {"channel": str, "key": str},
    "alert_settled": {"channel": str, "number": int, "keys": list},
    "stopped": {"reason": str},
    "alert_problem": {"number": int, "problem": str},
    "no_room": {"data": str, "free": int},
    "sampler": {"reason": str},
    "allocations": {
        "end": int,
        "lines": list,
        "rss": dict,
        "heap": dict,
        "traced": int,
        "overhead": int,
    },
    "descriptors": {"pid": int, "kinds": dict},
    "mark": {"text": str},
    "reader_memory": {"seconds": _NUMBER, "bytes": int},
    "line": {"text": str, "channel": str},
    "stall": {"pid": int, "since": int, "call": str, "state": str, "stack": str},
    "segments": {"last": list, "others": (list, type(...))},
    "libraries": {"pid": int, "paths": list},
    "gpu": {"gpu": int, "uuid": str, "name": str},
    "gpu_status": {"reason": str},
    "xid": {"gpu": int, "xid": int},
    "mig_process": {"gpu": int, "pid": int, "instance": list},
    "unchecked": {"reason": str, "source": (int, type(None), type(...))},
    "monitor_restarted": {"silence": _NUMBER},
    "frozen": {"end": int},
    "limits": {"cores": _NUMBER},
}
_FIELD_TYPES = {event: [("at", int), *fields.items()] for event, fields in _REQUIRED.items()}


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    for field, kind in _FIELD_TYPES.get(event["event"]) or [("at", int)]:
        value = event.get(field, ...)
        if not isinstance(value, kind) or (isinstance(value, int) and abs(value) >> 64):
            return None
    return event if 0 <= event["at"] < 1 << 62 else None
