"""Takes host names, user names and paths out of text, for a report that will be public."""

from __future__ import annotations

import contextlib
import getpass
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
_ADDRESS = re.compile(r"\b(?!127\.)\d{1,3}(?:\.\d{1,3}){3}\b(?![.\w])")


def anonymizer(data: RunData) -> Callable[[str], str]:
    """Returns a function that takes this run's hosts, users and folders out of a text."""
    record = data.record
    hosts = [host.name for host in record.hosts.values() if data.has(Has.RESOURCES)]
    hosts.append(str(record.manifest.get("host") or ""))
    names = {
        name: f"host-{number}"
        for number, host in reversed(list(enumerate(hosts, 1)))
        for name in (host, host.partition(".")[0])
    }
    texts = [repr(record.manifest), *(" ".join(process.command) for process in record.processes)]
    texts += [line["text"] for line in record.console()]
    texts += [event["traceback"] for event in record.events("exception")]
    users = {user for text in texts for user in _HOME.findall(text)}
    users.add(str(record.manifest.get("user") or ""))
    with contextlib.suppress(OSError, KeyError):
        users.add(getpass.getuser())
    names = {name: new for name, new in {**dict.fromkeys(users, "user"), **names}.items() if name}
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    any_name = re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])")
    folder = str(record.manifest.get("cwd") or "")

    def scrub(text: str) -> str:
        text = _URL_HOST.sub("host", text)
        text = text.replace(folder, "…") if len(folder) > 1 else text
        text = _PATH.sub("…/", _QUOTED_PATH.sub("…/", _HOME.sub("/home/user", text)))
        text = _ADDRESS.sub("address", text)
        return any_name.sub(lambda match: names[match[0]], text) if names else text

    return scrub
