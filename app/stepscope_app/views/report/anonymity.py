"""Takes host names, user names, addresses and paths out of text, for a public report."""

from __future__ import annotations

import contextlib
import getpass
import ipaddress
import re
from collections.abc import Callable

from stepscope_app.data.contents import Has
from stepscope_app.data.run_data import RunData

_HOME = re.compile(r"[/\\](?:home|Users)[/\\]+([^/\\\s\"']+)")
# A path's last part stays, since a traceback is useless without it. Quoted ones may hold spaces.
_QUOTED_PATH = re.compile(r"""(?<=["'])(?:[A-Za-z]:|~)?[/\\][^"'\n]*[/\\]""")
_PATH = re.compile(
    r"""(?<![\w.…/\\-])(?:[A-Za-z]:|~[\w.-]*|\.\.?)?[/\\]+(?:[^\s"'<>|:,;()/\\]+[/\\]+)+"""
)
_URL_HOST = re.compile(r"""(?<=://)[^/\s"']+""")
_IPV4 = re.compile(r"(?<![\d.])(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)")
# A candidate. The long group tells it from a slice, such as [1::2], and from the loopback address.
_IPV6 = re.compile(r"(?i)(?<![\w:])(?=[\da-f:]*[\da-f]{3})(?:[\da-f]{0,4}:){2,8}[\da-f]{0,5}(?!\w)")

_NAME = r"[a-z][\w-]{0,62}(?:\.[a-z][\w-]{0,62}){0,8}"
_NUMBERED_NAME = rf"(?=[a-z]+[\d.-]\w){_NAME}"  # unlike any word of a sentence
# Where logs and file names give a host. The run does not know these hosts, if it was imported.
_HOST_MENTIONS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"tfevents\.\d+\.([\w-]+(?:\.(?!\d+\b|v2\b)[\w-]+)*)",
        rf"(?<![a-z])(?:host_?name|node_?name|node_?list|host)[\"']?\s*[:=]\s*[\"']?({_NAME})",
        rf"\b(?:host|node|machine|server|running on|ssh)[\s:=\"']+({_NUMBERED_NAME})",
        rf"\b(?:JOB|STEP) [\w.]+ ON ({_NAME})",
        rf"\b(?:slurmstepd-|srun: error: )({_NAME}):",
        rf"^\[?({_NAME}):\d+(?:\]|:\d+[ :])",  # Open MPI, NCCL and UCX
        rf"^[a-z]{{3}} +\d+ \d\d:\d\d:\d\d ({_NAME}) [\w-]+(?:\[\d+\])?:",  # syslog
        rf"(?<=\w)@({_NAME})(?=[:\s]~|:/|[$#] )",  # a shell's prompt
        r"\b(ip-\d+-\d+-\d+-\d+)",
        rf"(?<![\w.-])({_NAME}\.[\w-]+\.(?:com|org|edu|gov|local|internal|lan|cluster))(?![\w(])",
    )
]
_USER_AT_HOST = re.compile(rf"(?<![\w.-])([a-z][\w.-]{{0,31}})@{_NAME}(?=[:\s]~|:/|[$#] )", re.I)
_NO_HOSTS = {"localhost", "none", "null", "true", "false", "cpu"}


def anonymizer(data: RunData) -> Callable[[str], str]:
    """Returns a function that takes this run's hosts, users and folders out of a text."""
    text = _all_text(data)
    stand_ins = dict.fromkeys(_users(data, text), "user")
    for number, host in reversed(list(enumerate(_hosts(data, text), 1))):
        stand_ins |= dict.fromkeys((host, host.partition(".")[0]), f"host-{number}")
    names = sorted(filter(None, stand_ins), key=len, reverse=True)
    alternatives = "|".join(map(re.escape, names)) or "(?!)"
    any_name = re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE)
    folder = str(data.record.manifest.get("cwd") or "")

    def scrub(text: str) -> str:
        text = _URL_HOST.sub("host", text)
        text = text.replace(folder, "…") if len(folder) > 1 else text
        text = _PATH.sub("…/", _QUOTED_PATH.sub("…/", _HOME.sub("/home/user", text)))
        text = _IPV6.sub(_without_ipv6, _IPV4.sub("address", text))
        return any_name.sub(lambda match: stand_ins.get(match[0].lower(), "name"), text)

    return scrub


def _all_text(data: RunData) -> str:
    record = data.record
    texts = [repr(record.manifest), *(" ".join(process.command) for process in record.processes)]
    texts += [line["text"] for line in record.console()]
    texts += [event["traceback"] for event in record.events("exception")]
    return "\n".join(dict.fromkeys(texts))


def _hosts(data: RunData, text: str) -> list[str]:
    """Returns the run's own hosts and then those that its text mentions, in lower case."""
    hosts = [host.name for host in data.record.hosts.values() if data.has(Has.RESOURCES)]
    hosts.append(str(data.record.manifest.get("host") or ""))
    mentioned = (name for pattern in _HOST_MENTIONS for name in pattern.findall(text))
    hosts += [name for name in mentioned if name.lower() not in _NO_HOSTS]
    return list(dict.fromkeys(host.lower() for host in hosts if host))


def _users(data: RunData, text: str) -> set[str]:
    users = {*_HOME.findall(text), *_USER_AT_HOST.findall(text)}
    users.add(str(data.record.manifest.get("user") or ""))
    with contextlib.suppress(OSError, KeyError):
        users.add(getpass.getuser())
    return {user.lower() for user in users}


def _without_ipv6(match: re.Match[str]) -> str:
    """Returns "address" if the match is one. A port, or a sentence's colon, may follow it."""
    head, colon, tail = match[0].rpartition(":")
    for address, rest in ((match[0], ""), (head, colon + tail)):
        with contextlib.suppress(ValueError):
            ipaddress.IPv6Address(address)
            return f"address{rest}"
    return match[0]
