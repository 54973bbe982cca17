"""Copies a program's output to where it was going, and its lines into the run."""

from __future__ import annotations

import contextlib
import io
import os
import re
import select
import sys
import threading
from pathlib import Path

from stepscope.monitor.sidecar import ignore_stop_signals, split_arguments
from stepscope.store.console import MAX_LINE_CHARS, ConsoleWriter
from stepscope.store.layout import Host
from stepscope.system import now

# A line with no end is recorded after this much silence: it may be a prompt, or precede a crash.
UNFINISHED_LINE_SECONDS = 0.5

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-Z\\-_])")


def plain_text(line: str) -> str:
    """Returns what a terminal is left showing: no colour codes, a progress bar's last state."""
    states = _ESCAPES.sub("", line).split("\r")
    return next((state for state in reversed(states) if state.strip()), "").rstrip()


def copy_window_size(terminal: int, pseudo_terminal: int) -> None:
    import fcntl
    import termios

    with contextlib.suppress(OSError):
        size = fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))
        fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, size)


class _ConsoleSink:
    """Writes lines to the run's console. If that fails, the program's output still flows."""

    def __init__(self, host_folder: Path) -> None:
        self._lock = threading.Lock()
        self._writer: ConsoleWriter | None = None
        with contextlib.suppress(OSError):
            self._writer = ConsoleWriter(Host.read(host_folder), os.getpid())

    def add(self, channel: str, lines: list[bytes]) -> None:
        at = now()
        with self._lock, contextlib.suppress(OSError):
            for line in lines:
                text = plain_text(line.decode(errors="replace"))
                if text and self._writer is not None:
                    self._writer.write(at, channel, text)


def _relay(channel: str, source: int, destination: int, lines: _ConsoleSink) -> None:
    is_terminal = os.isatty(source) and sys.platform != "win32"
    # On Windows this is what turns UTF-8 into the console's characters.
    output = open(destination, "wb", buffering=0)  # noqa: SIM115
    unfinished = b""
    while True:
        if is_terminal:
            copy_window_size(destination, source)
        if not _is_readable(source):
            if b"\r" not in unfinished:
                lines.add(channel, [unfinished])
                unfinished = b""
            continue
        try:
            data = os.read(source, 1 << 16)
        except OSError:  # how a pseudo-terminal says that its last writer is gone
            data = b""
        if not data:
            break
        *complete, unfinished = (unfinished + data).split(b"\n")
        if len(unfinished) > 4 * MAX_LINE_CHARS:
            if b"\r" not in unfinished:
                complete.append(unfinished)
            unfinished = unfinished[-MAX_LINE_CHARS:] if b"\r" in unfinished else b""
        lines.add(channel, complete)
        _write_all(output, data)
    lines.add(channel, [unfinished])


def _is_readable(descriptor: int) -> bool:
    if sys.platform == "win32":
        return True
    return bool(select.select([descriptor], [], [], UNFINISHED_LINE_SECONDS)[0])


def _write_all(output: io.RawIOBase, data: bytes) -> None:
    with contextlib.suppress(OSError):  # The terminal is gone. The lines are still recorded.
        while data:
            written = output.write(data)
            if written is None:
                select.select([], [output], [])
            data = data[written or 0 :]


def main(arguments: list[str]) -> None:
    ignore_stop_signals()
    (host_folder, *channels), descriptors = split_arguments(arguments)
    lines = _ConsoleSink(Path(host_folder))
    threads = [
        threading.Thread(target=_relay, args=(channel, source, destination, lines))
        for channel, source, destination in zip(channels, descriptors[::2], descriptors[1::2])
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)
