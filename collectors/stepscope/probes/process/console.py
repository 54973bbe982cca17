"""Routes stdout and stderr through a relay process, which outlives a crash and records its end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import NamedTuple

from stepscope import settings, windows
from stepscope.errors import warn_once
from stepscope.monitor.sidecar import Sidecar
from stepscope.store.layout import Host

# How long closing waits for the last output to be passed on.
MAX_DRAIN_SECONDS = 0.3


class _Channel(NamedTuple):
    name: str
    targets: tuple[int, ...]  # the descriptors that it stands in for
    read_end: int
    write_end: int
    destination: int


class ConsoleCapture:
    """Starts the relay, which shows and records all that is written to `write_ends`."""

    def __init__(self, host: Host) -> None:
        # One channel where both go to one place, so that their lines keep their order.
        # Windows gives pipes and consoles no identity.
        has_identity = os.fstat(1).st_ino or (os.isatty(1) and os.isatty(2))
        is_one = has_identity and os.path.sameopenfile(1, 2)
        groups = {"both": (1, 2)} if is_one else {"stdout": (1,), "stderr": (2,)}
        self._channels = [
            _Channel(name, targets, *_open_channel(targets[0]), os.dup(targets[0]))
            for name, targets in groups.items()
        ]
        self._is_redirected = False
        self._copiers: list[threading.Thread] = []
        self._relay = Sidecar(
            "stepscope.monitor.relay",
            [str(host.folder), *(channel.name for channel in self._channels)],
            [end for channel in self._channels for end in (channel.read_end, channel.destination)],
        )

    @classmethod
    def of_this_process(cls, host: Host) -> ConsoleCapture | None:
        """Captures this process's own output. Returns None if `stepscope run` does so already."""
        if os.environ.get(settings.LAUNCHER_PID):
            return None
        capture = cls(host)
        _flush()
        for target, write_end in capture.write_ends.items():
            os.dup2(write_end, target)
        capture._is_redirected = True
        windows.reopen_standard_streams()
        flush_each_line()
        return capture

    @property
    def write_ends(self) -> dict[int, int]:
        """The descriptors to put in place of 1 and 2."""
        return {
            target: channel.write_end for channel in self._channels for target in channel.targets
        }

    def keep_flowing(self) -> None:
        """Passes output on from here if the relay was killed: writers would block for ever."""
        if not self._copiers and self._channels and self._relay.has_ended():
            for channel in self._channels:
                ends = os.dup(channel.read_end), os.dup(channel.destination)
                self._copiers.append(threading.Thread(target=_copy_output, args=ends, daemon=True))
                self._copiers[-1].start()
            warn_once("recorder", "The console relay has ended: output is shown but not recorded.")

    def close(self) -> None:
        self.keep_flowing()
        _flush()
        channels, self._channels = self._channels, []
        for channel in channels:
            if self._is_redirected:
                for target in channel.targets:
                    os.dup2(channel.destination, target)
            for descriptor in (channel.write_end, channel.read_end, channel.destination):
                os.close(descriptor)
        if self._is_redirected and channels:
            windows.reopen_standard_streams()
        self._relay.wait(MAX_DRAIN_SECONDS)
        for thread in self._copiers:
            thread.join(MAX_DRAIN_SECONDS)


def flush_each_line() -> None:
    """Makes stdout line-buffered: text in Python's buffer has no time, and is lost in a crash."""
    with contextlib.suppress(Exception):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _open_channel(target: int) -> tuple[int, int]:
    """Opens a pipe, or a pty in place of a terminal, so that colours and progress bars stay on."""
    if not (os.isatty(target) and hasattr(os, "openpty")):
        return os.pipe()
    import termios

    from stepscope.monitor.relay import copy_window_size

    read_end, write_end = os.openpty()
    attributes = termios.tcgetattr(write_end)
    attributes[1] &= ~termios.OPOST  # The real terminal translates line ends.
    termios.tcsetattr(write_end, termios.TCSANOW, attributes)
    copy_window_size(target, read_end)
    return read_end, write_end


def _copy_output(source: int, destination: int) -> None:
    with contextlib.suppress(OSError), open(destination, "wb") as output:
        while data := os.read(source, 1 << 16):
            output.write(data)
            output.flush()
    os.close(source)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
