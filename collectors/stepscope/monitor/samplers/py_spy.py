"""Runs py-spy on one process for a while, and reads the trace that it writes at its end."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from stepscope.store.stacks import Call
from stepscope.system import now

# By thread: each time at which its stack had changed, and the calls from then on, outermost first.
Trace = dict[int, list[tuple[int, tuple[Call, ...]]]]

# From py-spy's start to the zero of its times.
STARTUP_NS = 2_000_000
# The process is not paused, so a read may catch other bytes than a function's name.
_FUNCTION = re.compile(r"[\w.<> ]{1,200}")
_MAX_PATH_CHARS = 1000
_MAX_LINE = 10_000_000


def find_py_spy() -> str | None:
    folder = os.path.dirname(sys.executable)
    folders = [folder, os.path.join(folder, "Scripts"), os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


class Recording:
    """One py-spy process. It ends with its target, at `stop`, or after about `max_seconds`."""

    def __init__(self, program: str, pid: int, rate: int, max_seconds: int, folder: Path) -> None:
        self.pid, self.rate = pid, rate
        self.stopped_at: int | None = None
        self.cpu_seconds = 0.0  # known once it was stopped
        self._output = folder / f".samples-{pid}-{now():x}.json"
        options = {"pid": pid, "rate": rate, "duration": max_seconds, "output": self._output}
        command = [program, "record", "--nonblocking", "--idle", "--full-filenames"]
        command += ["--format=chrometrace", *(f"--{key}={value}" for key, value in options.items())]
        with open(self._output.with_suffix(".err"), "wb") as errors:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors
            )
        self.start = now() + STARTUP_NS

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """Asks it to write its trace, which it does at its next sample."""
        if self.stopped_at is None:
            self.stopped_at = now()
            with contextlib.suppress(psutil.Error):
                self.cpu_seconds = sum(psutil.Process(self._process.pid).cpu_times()[:2])
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGINT)

    def finish(self) -> tuple[Trace, str]:
        """Ends it if need be. Returns its trace and, if that is empty, why."""
        self._process.kill()
        code, errors = self._process.wait(), self._output.with_suffix(".err")
        try:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if trace := _read_trace(self._output, self.start):
                    return trace, ""
            lines = errors.read_text(errors="replace").strip().splitlines()
            return {}, lines[0][:200] if lines else f"it ended with status {code}"
        finally:
            self._output.unlink(missing_ok=True)
            errors.unlink(missing_ok=True)


def _read_trace(path: Path, start: int) -> Trace:
    stacks: dict[int, list[Call]] = defaultdict(list)
    trace: Trace = defaultdict(list)
    events = json.loads(path.read_bytes())
    for (thread, at), changes in itertools.groupby(events, operator.itemgetter("tid", "ts")):
        stack = stacks[thread]
        for event in changes:
            if event["ph"] == "B":
                stack.append(_call(event["name"], event["args"]["filename"], event["args"]["line"]))
            elif event["ph"] == "E":
                stack.pop()
        trace[thread].append((start + 1000 * at, tuple(stack)))
    return dict(trace)


def _call(name: str, file: str, line: int | None) -> Call:
    is_whole = _FUNCTION.fullmatch(name) and file.isprintable() and len(file) <= _MAX_PATH_CHARS
    return (name, file, min(line or 0, _MAX_LINE)) if is_whole else ("?", "<frozen>", 0)
