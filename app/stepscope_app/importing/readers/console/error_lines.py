"""Tells the lines that speak of an error, or may begin a failure's account, from all others."""

from __future__ import annotations

import functools
import re

from stepscope_app.importing.readers.console import deaths, tracebacks

# In lower case. Generous with what programs say, but a word alone is prose.
_ERROR_PHRASES = (
    r"error(?:[:\]!(]| [-#|\d]| in |device)|exception(?::| in thread)|fatal[:\] ]"
    r"|failed(?::| to | with )"
    r"|cannot (?:re-|make c|init)|can't capture|not (?:initialized|complete)|_not_initialized"
    r"|gladloadgl|initi?alization error|huge value in|expects all elements|satisfy the constraint"
    r"|overflow detected|miss interactions|illegal memory|fail to allocate|time-?out(?: of \d|$)"
    r"|timed out|signal \d+ caught|too long to respond|still in use|instance crash|too many open"
    r"|insufficient shared|instead of /dev/shm|memory pressure|low on memory|unexpectedly exits"
    r"|fallen off the bus|xid[ :]|slow compile|has forked and|nesting violated|out of memory"
)
_SAYS_ERROR = re.compile(_ERROR_PHRASES)
_NAMES_ERROR = re.compile(r"\w(?:Error|Exception)\b|\b(?:ERROR|FATAL|CRITICAL)\b")
_OPENS_TROUBLE = re.compile(f"{tracebacks.OPENINGS.lower()}|{deaths.OPENINGS}")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def judge(text: str) -> tuple[bool, bool]:
    """Whether it is an error line, and whether it may begin a traceback, a dump or a death."""
    return _judge(text.encode(errors="replace").translate(_ZEROS))


@functools.lru_cache(maxsize=2048)
def _judge(shape: bytes) -> tuple[bool, bool]:
    """A log repeats a few shapes of line with other figures, and the searches are slow."""
    text = shape.decode()
    lowered = text.lower()
    is_error = _SAYS_ERROR.search(lowered) or _NAMES_ERROR.search(text)
    return is_error is not None, _OPENS_TROUBLE.search(lowered) is not None
