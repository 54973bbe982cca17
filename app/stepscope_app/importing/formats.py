"""The formats that can be imported, and how a file's is told from its content."""

from __future__ import annotations

from types import ModuleType

from stepscope import words
from stepscope_app.importing.common import frameworks
from stepscope_app.importing.common.source import Source
from stepscope_app.importing.readers import json_lines, tables, tensorboard
from stepscope_app.importing.readers.console import console
from stepscope_app.importing.readers.video import clips

# Each has `NAME`, `DESCRIPTION`, `recognises(source)` and `read(source)`, which yields facts; only
# `clips` writes its frames itself. The first that recognises a file reads it.
FORMATS = (tensorboard, clips, json_lines, tables, console)


def format_of(source: Source) -> ModuleType | None:
    return next((one for one in FORMATS if one.recognises(source)), None)


def known_formats() -> str:
    descriptions = "; ".join(one.DESCRIPTION for one in reversed(FORMATS))
    names = words.listing(frameworks.framework_names(), most=100)
    return f"The known formats are: {descriptions}. Tables may be those of {names}."
