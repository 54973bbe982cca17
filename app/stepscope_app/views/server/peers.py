"""Finds out whether a connection over loopback comes from the user who runs this server."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from stepscope import system

SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
# The kernel lists sockets in pieces, so a reading can miss one while others open and close.
READINGS = 3

Endpoint = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def is_own_user(host: str, port: int) -> bool | None:
    """Whether the socket at this address is this user's, or None if the system does not say."""
    peer = _endpoint(host, port)
    owners = _owners_in_proc if system.LINUX else _owners_by_psutil
    for _ in range(READINGS):
        with contextlib.suppress(OSError, psutil.Error):
            # Both ends must match, since users can share a port towards different servers.
            ours = filter(None, map(_ends, psutil.Process().net_connections("tcp")))
            theirs = {(remote, local) for local, remote in ours if remote == peer}
            if answers := list(owners(theirs)):
                return all(answers)
    return None


def _owners_in_proc(wanted: set[tuple[Endpoint, Endpoint]]) -> Iterator[bool]:
    """Yields, for each socket with such a local and remote end, whether it is this user's."""
    ports = {f":{local[1]:04X}" for local, _ in wanted}
    for table in filter(Path.exists, SOCKET_TABLES):
        for row in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, uid, _, inode, *_ = row.split()
            # A socket that was closed has no inode, and is listed as root's.
            is_candidate = local[-5:] in ports and inode != "0"
            if is_candidate and (_proc_endpoint(local), _proc_endpoint(remote)) in wanted:
                yield int(uid) == os.geteuid()


def _owners_by_psutil(wanted: set[tuple[Endpoint, Endpoint]]) -> Iterator[bool]:
    """The same, on systems without /proc."""
    user = psutil.Process().username()
    try:
        pids = [
            connection.pid
            for connection in psutil.net_connections("tcp")
            if connection.pid and _ends(connection) in wanted
        ]
    except psutil.AccessDenied:  # macOS lists the sockets of a user's own processes only.
        pids = [process.pid for process in psutil.process_iter() if _holds(process, wanted)]
    for pid in pids:
        yield psutil.Process(pid).username() == user


def _holds(process: psutil.Process, wanted: set[tuple[Endpoint, Endpoint]]) -> bool:
    try:
        return any(_ends(connection) in wanted for connection in process.net_connections("tcp"))
    except psutil.Error:
        return False


def _ends(connection: Any) -> tuple[Endpoint, Endpoint] | None:
    if not connection.raddr:
        return None
    return _endpoint(*connection.laddr), _endpoint(*connection.raddr)


def _proc_endpoint(text: str) -> Endpoint:
    """Reads an address that is written as 32-bit words in the machine's byte order."""
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return _endpoint(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _endpoint(host: str | bytes, port: int) -> Endpoint:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port
