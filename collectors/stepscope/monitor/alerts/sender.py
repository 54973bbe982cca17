"""Sends messages through Apprise, on a thread of its own and at a capped rate."""

from __future__ import annotations

import importlib
import logging
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stepscope import redaction, words

# Further messages wait, and then go as one.
MAX_MESSAGES, WINDOW_SECONDS = 8, 600
RETRY_SECONDS = (2, 10, 60)
MAX_BODY_CHARS = 3500
POLL_SECONDS = 0.1
# What chat services take for a mention, a link or an escape gets a zero-width space.
_MARKUP = re.compile(r"(?<=@)(?=\S)|(?<=<)(?=[!@#]|\w+:)|(?<=\])(?=\()")
_TYPES = {"error": "failure", "warning": "warning"}


class Message(NamedTuple):
    title: str
    body: str
    severity: str = "info"
    pictures: dict[str, bytes] | None = None


def as_text(text: str) -> str:
    return _MARKUP.sub("\u200b", words.printable(redaction.without_secrets(text)))


def service_of(url: str) -> Any:
    """Returns Apprise's service for a URL, or None if it takes no such URL."""
    logging.getLogger("apprise").disabled = True  # Its lines may quote the URL.
    apprise = importlib.import_module("apprise").Apprise()
    return apprise if apprise.add(url) else None


def deliver(service: Any, message: Message) -> bool:
    """Returns whether the service has taken the message."""
    with tempfile.TemporaryDirectory(prefix="stepscope-alert-") as folder:
        takes_pictures = all(one.attachment_support for one in service)
        pictures = message.pictures if takes_pictures and message.pictures else {}
        for name, content in pictures.items():
            Path(folder, name).write_bytes(content)
        try:
            return bool(
                service.notify(
                    title=as_text(message.title),
                    body=as_text(message.body[:MAX_BODY_CHARS]),
                    body_format="text",
                    notify_type=_TYPES.get(message.severity, "info"),
                    attach=[str(Path(folder, name)) for name in pictures] or None,
                )
            )
        except Exception:
            return False


class Sender:
    """One service's queue. `on_problem` gets a phrase that holds nothing of the URL."""

    def __init__(self, url: str, on_problem: Callable[[str], None]) -> None:
        self._url, self._on_problem = url, on_problem
        self._queue: deque[Message] = deque()
        self._sent: deque[float] = deque(maxlen=MAX_MESSAGES)
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._queue.append(message)

    def finish(self, deadline: float) -> None:
        """Sends what waits, whatever the cap, until a time on the monotonic clock."""
        self._finishing.set()
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self) -> None:
        service = service_of(self._url)
        if service is None:
            return self._on_problem("is not one that Apprise knows")
        while not self._finishing.wait(0 if self._is_free() else POLL_SECONDS) or self._queue:
            if self._is_free() or (self._queue and self._finishing.is_set()):
                is_full = len(self._sent) == MAX_MESSAGES
                messages = [
                    self._queue.popleft() for _ in range(len(self._queue) if is_full else 1)
                ]
                self._sent.append(time.monotonic())
                self._deliver(service, _merged(messages))
        return None

    def _is_free(self) -> bool:
        has_room = (
            len(self._sent) < MAX_MESSAGES or time.monotonic() - self._sent[0] > WINDOW_SECONDS
        )
        return bool(self._queue) and has_room

    def _deliver(self, service: Any, message: Message) -> None:
        for pause in RETRY_SECONDS:
            if deliver(service, message):
                return
            message = message._replace(pictures=None)  # They may be what it refuses.
            if self._finishing.wait(pause):
                break
        if not deliver(service, message):
            self._on_problem("did not take a message")


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    worst = "error" if any(one.severity == "error" for one in messages) else "warning"
    body = "\n\n".join(f"{one.title}\n{one.body}" for one in messages)
    return Message(f"stepscope: {len(messages)} more alerts", body, worst)
