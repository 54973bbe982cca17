"""Finds the lines that speak of an error, and those that may begin a failure."""

from __future__ import annotations

import functools
import re

from stepscope_app.importing.readers.console import crashes, tracebacks, wording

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
    r"|job killed|job exceeded|job deleted|oomkilled|evicted|deadline|low on resource|preempt"
    r"|memory limit|terminate called|terminating (?:with|due)|pure virtual|double free|\w\(\): "
    r"|corrupted (?:size|double)|stack smashing|watchdog|process down|fail to launch|bad_alloc"
    r"|windowless context|no space left|quota exceeded|exited on signal|exit code 000|mjwarn_"
    r"|buffer is full|arena memory|cannot be scheduled|node shutdown|storage usage exceeds"
)
_ERROR_PHRASE = re.compile(_ERROR_PHRASES)
_ERROR_NAME = re.compile(r"\w(?:Error|Exception)\b|\b(?:ERROR|FATAL|CRITICAL)\b")
_HINT = re.compile(wording.ERROR_HINTS)
_OPENS_FAILURE = re.compile(f"{tracebacks.OPENINGS.lower()}|{crashes.OPENINGS}")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def classify(text: str) -> tuple[bool, bool]:
    """Returns whether it is an error line, and whether it may begin a traceback or a crash."""
    return _classify(text.encode(errors="replace").translate(_ZEROS))


@functools.lru_cache(maxsize=2048)
def _classify(shape: bytes) -> tuple[bool, bool]:
    """Classifies a line whose digits are zeros: a log repeats few shapes, and searches are slow."""
    text = shape.decode()
    lowered = text.lower()
    is_error = bool(_ERROR_PHRASE.search(lowered) or _ERROR_NAME.search(text))
    if not is_error and _HINT.search(lowered):
        is_error = wording.is_fatal(text) or wording.is_logged_error(text)
    return is_error, _OPENS_FAILURE.search(lowered) is not None
