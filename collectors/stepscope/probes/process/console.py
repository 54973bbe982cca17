"""Routes stdout and stderr through a relay process, which outlives a crash and so hears its end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import NamedTuple

from stepscope import settings
from stepscope.errors import warn_once
from stepscope.monitor.launch import Sidecar
from stepscope.store.layout import Host

DRAIN_SECONDS = 0.3


class _Channel(NamedTuple):
    name: str
    targets: tuple[int, ...]  # the descriptors that it stands in for
    read_end: int
    write_end: int
    destination: int


class ConsoleCapture:
    def __init__(self, host: Host) -> None:
        # One channel where both go to one place, so that their lines keep their order.
        groups = (
            {"both": (1, 2)} if os.path.sameopenfile(1, 2) else {"stdout": (1,), "stderr": (2,)}
        )
        self._channels = [
            _Channel(name, targets, *_open_channel(targets[0]), os.dup(targets[0]))
            for name, targets in groups.items()
        ]
        self._is_redirected = False
        self._stand_ins: list[threading.Thread] = []
        self._relay = Sidecar(
            "stepscope.monitor.relay",
            [str(host.folder), *(channel.name for channel in self._channels)],
            [end for channel in self._channels for end in (channel.read_end, channel.destination)],
        )

    @classmethod
    def of_this_process(cls, host: Host) -> ConsoleCapture | None:
        if os.environ.get(settings.LAUNCHER_PID):
            return None  # `stepscope run` already captures it.
        capture = cls(host)
        _flush()
        for target, write_end in capture.write_ends.items():
            os.dup2(write_end, target)
        capture._is_redirected = True
        flush_each_line()
        return capture

    @property
    def write_ends(self) -> dict[int, int]:
        """What to put in place of descriptors 1 and 2."""
        return {
            target: channel.write_end for channel in self._channels for target in channel.targets
        }

    def keep_flowing(self) -> None:
        """If the relay was killed, pass output on from here: writers would block for ever."""
        if not self._stand_ins and self._channels and self._relay.has_ended():
            for channel in self._channels:
                ends = os.dup(channel.read_end), os.dup(channel.destination)
                self._stand_ins.append(threading.Thread(target=_pass_on, args=ends, daemon=True))
                self._stand_ins[-1].start()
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
        self._relay.wait(DRAIN_SECONDS)
        for thread in self._stand_ins:
            thread.join(DRAIN_SECONDS)


def flush_each_line() -> None:
    """Text in Python's buffer has no time yet, and is lost in a crash."""
    with contextlib.suppress(Exception):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _open_channel(target: int) -> tuple[int, int]:
    """A terminal for a terminal, so that colours and progress bars stay on."""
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


def _pass_on(source: int, destination: int) -> None:
    with contextlib.suppress(OSError), open(destination, "wb") as output:
        while data := os.read(source, 1 << 16):
            output.write(data)
            output.flush()
    os.close(source)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
