"""Reads one JSON object for each iteration, as in RLlib's `result.json`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from stepscope_app.importing.common import frameworks
from stepscope_app.importing.common.entries import Entry, Row, Skipped
from stepscope_app.importing.common.source import LINE_ENDS, Source

NAME = "JSON lines"
DESCRIPTION = "result.json, progress.json and metrics.jsonl"

SAMPLED_LINES = 5
MAX_DEPTH = 8


def recognises(source: Source) -> bool:
    return _framework(source) is not None


def read(source: Source) -> Iterator[Entry]:
    framework = _framework(source)
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            values = _values(line)
            if values and framework:
                yield Row(values, framework, is_iteration=framework.ends_iteration(values))
            elif line.endswith(LINE_ENDS):
                yield Skipped(number, "it is no JSON object with numbers")
            else:
                yield Skipped(number, "it is cut short")


def _framework(source: Source) -> frameworks.Framework | None:
    lines = source.first_lines(SAMPLED_LINES)
    return frameworks.identify(*{name: None for line in lines for name in _values(line)})


def _values(line: str) -> dict[str, float]:
    try:
        content = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    return dict(_flat(content, "", 0)) if isinstance(content, dict) else {}


def _flat(content: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in content.items():
        if isinstance(value, float):
            yield prefix + key, value
        elif isinstance(value, dict) and depth < MAX_DEPTH and prefix + key != "config":
            yield from _flat(value, f"{prefix}{key}/", depth + 1)
