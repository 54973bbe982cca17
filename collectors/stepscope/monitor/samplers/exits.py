"""Learns how a process ended, as far as the system tells one that is not its parent."""

from __future__ import annotations

import os
import struct
import sys

from stepscope import system
from stepscope.interruptions import tolerating

_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 and later answer it even after the process is reaped.
_PIDFD_INFO_EXIT = 1 << 3
_QUERY_LIMITED_INFORMATION = 0x1000


def open_pidfd(pid: int) -> int | None:
    """Returns a descriptor that becomes readable when the process ends, if the system has them."""
    if system.LINUX:
        with tolerating(OSError, AttributeError):
            return os.pidfd_open(pid)
    return None


def open_handle(pid: int) -> int | None:
    """Returns what keeps a process's exit code readable on Windows; elsewhere None."""
    if sys.platform == "win32":
        import _winapi

        with tolerating(OSError):
            return _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)
    return None


def take_code(handle: int) -> int | None:
    """Returns the exit code behind one of `open_handle`'s handles, and closes that."""
    code = None
    if sys.platform == "win32":
        import _winapi

        with tolerating(OSError):
            code = _winapi.GetExitCodeProcess(handle)
            _winapi.CloseHandle(handle)
    return code


def exit_code(pid: int, birth: int, pidfd: int | None) -> int | None:
    """Returns the code as `subprocess` does, negative for a signal; None if it cannot be known."""
    if not system.LINUX:
        return None
    with tolerating(OSError, IndexError, ValueError):
        stat = system.ProcStat.read(pid)
        if stat.has_exited and stat.birth == birth and stat.wait_status is not None:
            return os.waitstatus_to_exitcode(stat.wait_status)
    if pidfd is not None:
        import fcntl

        with tolerating(OSError, ValueError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("<Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("<Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
