"""The formats that can be imported, and how a file's is told from its content."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from stepscope import words
from stepscope_app.importing.common import frameworks
from stepscope_app.importing.common.source import Source
from stepscope_app.importing.readers.console import line_formats

# Each has `NAME`, `DESCRIPTION`, `recognises(source)` and `read(source)`, which yields entries;
# only the video reader writes its frames itself. The first that recognises a file reads it.
READERS = ("tensorboard", "video.reader", "json_lines", "tables", "console.reader")
_MODULES = [import_module(f"stepscope_app.importing.readers.{name}") for name in READERS]


def reader_of(source: Source) -> ModuleType | None:
    return next((one for one in _MODULES if one.recognises(source)), None)


def known_formats() -> str:
    """Returns sentences that list the formats, for an error message."""
    descriptions = "; ".join(one.DESCRIPTION for one in reversed(_MODULES))
    known = [*frameworks.load(), *(one.framework for one in line_formats.load())]
    names = words.listing(list(dict.fromkeys(one.name for one in known)), max_items=100)
    return f"The known formats are: {descriptions}. Tables and reports may be those of {names}."
