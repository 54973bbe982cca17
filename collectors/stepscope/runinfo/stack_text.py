"""Reads the stacks that tracebacks, the fault handler, the watchdog and py-spy write."""

from __future__ import annotations

import re

MAX_SHOWN_LINES = 8

_FRAME = re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+),? in (?P<function>\S+)')
_PY_SPY_FRAME = re.compile(r"^ +(?P<function>\S+) \((?P<path>.+):(?P<line>\d+)\)$", re.MULTILINE)
# The standard library and the recorder: a user wants to see the call into them.
_PLUMBING = re.compile(
    r"/(lib/python[\d.]+t?|Lib)/(?!(site|dist)-packages)|/stepscope/probes/|^<frozen"
)


def innermost_frames(stack: str) -> list[str]:
    """Returns the innermost few lines of the thread that crashed, or else of the main one."""
    thread = _relevant_thread(stack)
    lines = [line for line in thread.splitlines() if line.strip(" ^~")]
    if _is_innermost_first(thread):
        return lines[:MAX_SHOWN_LINES]
    lines = lines[-MAX_SHOWN_LINES:]
    return lines[1:] if lines and lines[0].startswith("    ") else lines


def innermost_frame(stack: str) -> str:
    """Returns a phrase such as "in step at env.py line 12", or "" if the stack has no frame."""
    thread = _relevant_thread(stack)
    found = [*_FRAME.finditer(thread)] or [*_PY_SPY_FRAME.finditer(thread)]
    frames = found if _is_innermost_first(thread) else found[::-1]
    if not frames:
        return ""
    paths = {frame: frame["path"].replace("\\", "/") for frame in frames}
    frame = next((one for one in frames if not _PLUMBING.search(paths[one])), frames[0])
    parts = paths[frame].split("/")
    file = "/".join(parts[-2:]) if parts[-1].startswith("__") else parts[-1]
    return f"in {frame['function']} at {file} line {frame['line']}"


def _is_innermost_first(thread: str) -> bool:
    return "most recent call last" not in thread.partition("\n")[0] and thread.startswith(
        ("Current thread", "Thread", "Stack")
    )


def _relevant_thread(stack: str) -> str:
    """Returns the thread that crashed or was signalled, else the main one; a traceback whole."""
    threads = re.split(r"^(?=Current thread |Thread |Stack \()", stack, flags=re.MULTILINE)[1:]
    if not threads or stack.startswith("Traceback"):
        return stack.strip()
    current = [thread for thread in threads if thread.startswith("Current thread")]
    return (current or threads)[0].partition("\n\n")[0].strip()
