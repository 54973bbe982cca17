"""Starts the process that follows a run for alerts. Its URLs travel in its environment alone."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable

from stepscope import redaction, settings, system
from stepscope.errors import UsageError, warn_once
from stepscope.monitor.sidecar import Sidecar
from stepscope.store.layout import Host

NO_APPRISE = "Alerts need Apprise. Run `pip install apprise`, which is the extra `notify`."
STOP_FILE = ".stop"  # in a host's folder: the fault for which its launcher is to end the program
FROM_ENVIRONMENT, FROM_START = "environment", "start"


def split_urls(given: str | Iterable[str]) -> list[str]:
    """Returns the URLs in some texts, in which spaces or commas part them."""
    try:
        text = given if isinstance(given, str) else " ".join(given)
    except TypeError:
        raise UsageError("notify takes Apprise URLs as text: notify=['ntfy://topic'].") from None
    urls = [url for url in re.split(r"[\s,]+(?=[\w+.-]+://)", text.strip(" ,\n")) if url]
    redaction.keep_secret(urls)
    return urls


def urls_in_environment() -> list[str]:
    return split_urls(os.environ.get(settings.NOTIFY, ""))


def has_apprise() -> bool:
    return importlib.util.find_spec("apprise") is not None


def start_follower(host: Host, urls: list[str], channel: str, stop_on: str = "") -> Sidecar | None:
    """Starts it if there is anything to do. Of those of one `channel`, only one sends."""
    if urls and not has_apprise():
        warn_once("notify", f"No alerts will be sent. {NO_APPRISE}")
        urls = []
    if not (urls or stop_on):
        return None
    # The time tells it which attempt to follow, also when it is started again.
    arguments = [str(host.folder), channel, stop_on, str(system.now())]
    secrets = {settings.NOTIFY: " ".join(urls)}
    return Sidecar("stepscope.monitor.alerts.follower", arguments, variables=secrets)
