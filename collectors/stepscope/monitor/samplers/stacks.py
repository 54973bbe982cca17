"""Gets every thread's stack from a stalled process, by the gentlest means that works."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from stepscope import settings
from stepscope.monitor.samplers.py_spy import find_py_spy
from stepscope.store import layout
from stepscope.system import STACK_SIGNAL

MAX_ANSWER_SECONDS = 3 * layout.STACK_POLL_SECONDS


def read_stack(pid: int, folder: Path | None, is_stopped: bool) -> tuple[str, str]:
    """Returns the stacks and their source: "asked", "py-spy", "signalled", or "" for none."""
    if folder is not None and not is_stopped and (stack := _ask_watchdog(folder)):
        return stack, "asked"
    if stack := _py_spy(pid):
        return stack, "py-spy"
    if folder is not None and not is_stopped and (stack := _signal(pid, folder)):
        return stack, "signalled"
    return "", ""


def _ask_watchdog(folder: Path) -> str:
    """Asks the process's watchdog thread for the stacks. Returns "" if native code has the GIL."""
    request = folder / layout.STACK_REQUEST_FILE
    answer = request.with_suffix(".answer")
    answer.unlink(missing_ok=True)
    request.touch()
    try:
        return answer.read_text(errors="replace") if _wait_for(answer.exists) else ""
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


def _py_spy(pid: int) -> str:
    program = find_py_spy()
    if program is not None and settings.stack_sampling() == settings.ALL_STACKS:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = [program, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
            dump = subprocess.run(command, capture_output=True, timeout=3, check=True).stdout
            # What comes before the threads is the command line, which may hold secrets.
            return "Thread" + dump.decode(errors="replace").partition("\nThread")[2]
    return ""


def _signal(pid: int, folder: Path) -> str:
    """Signals the process to dump its stacks. Returns "" if it has not opted in."""
    path = folder / layout.STACK_FILE
    if STACK_SIGNAL is None or not path.exists():
        return ""
    size = path.stat().st_size
    os.kill(pid, STACK_SIGNAL)
    if _wait_for(lambda: path.stat().st_size > size):
        time.sleep(0.05)  # The dump is written a few bytes at a time.
    return path.read_bytes()[size:].decode(errors="replace")


def _wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + MAX_ANSWER_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
