"""A file that is being imported. It is only ever read, and never held whole."""

from __future__ import annotations

import codecs
import functools
import io
from collections.abc import Callable, Generator
from pathlib import Path

from stepscope import words
from stepscope.errors import StepscopeError

MAX_FILE_BYTES = 50_000_000_000
MAX_LINE_CHARS = 20_000_000
HEAD_BYTES = 4096
LINES_BETWEEN_REPORTS = 2000

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source:
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name  # as the run will call it: relative to what the user named
        self.size = path.stat().st_size
        # Readers call it now and then, with the share of the file that is done.
        self.report: Callable[[float], None] = lambda share: None

    def error(self, problem: str) -> StepscopeError:
        """`problem` gives the cause and the remedy."""
        return StepscopeError(f"Cannot import {self.path}: {problem}")

    def check_size(self) -> None:
        if self.size > MAX_FILE_BYTES:
            limit = words.size(MAX_FILE_BYTES)
            raise self.error(f"it has {words.size(self.size)}, and the limit is {limit}. Split it.")

    @property
    def head(self) -> bytes:
        """Not kept, since a folder may hold a million images."""
        with open(self.path, "rb") as file:
            return file.read(HEAD_BYTES)

    @functools.cached_property
    def encoding(self) -> str:
        head = self.head
        return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")

    @functools.cached_property
    def is_text(self) -> bool:
        """A crash can leave a stretch of zeros in a log, so only its beginning is judged."""
        text = self.head.decode(self.encoding, "replace").rstrip("\0")
        return 10 * (text.count("\0") + text.count("\ufffd")) < len(text)

    def lines(self) -> Generator[str]:
        """Each with its own end: LF, CRLF or CR. Only the last can be without one."""
        with open(self.path, "rb") as raw:
            text = io.TextIOWrapper(raw, self.encoding, "replace", newline="")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    raise self.error(
                        f"line {number:,} is longer than the limit of {MAX_LINE_CHARS:,}"
                        " characters. Remove that line from a copy."
                    )
                if number % LINES_BETWEEN_REPORTS == 0:
                    self.report(raw.tell() / max(1, self.size))
                yield line.replace("\0", "").lstrip("\ufeff")
