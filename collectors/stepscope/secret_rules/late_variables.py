"""Tells the console's relay of the secret variables that a program sets after its start.

They travel through a file that is only in memory, and that only the same user can open.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import Any

from stepscope import settings, system
from stepscope.descriptors import OwnDescriptor
from stepscope.interruptions import tolerating
from stepscope.secret_rules import known_values

_NAME = "stepscope-secrets"
_shared: set[str] = set()


class Exchange:
    """The file, as its owner holds it. Other systems than Linux have no `path` or `descriptors`."""

    def __init__(self) -> None:
        self.path = ""
        self.descriptors: list[int] = []
        _shared.clear()
        if system.LINUX:
            with tolerating(OSError, AttributeError):
                self._file = OwnDescriptor(os.memfd_create(_NAME))
                os.fchmod(self._file.number, 0o600)
                self.path = f"/proc/{os.getpid()}/fd/{self._file.number}"
                self.descriptors = [self._file.number]


class Inbox:
    """The file, as the relay reads it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, 0

    def read(self) -> None:
        size = os.fstat(self._descriptor).st_size
        if size > self._position:
            lines = os.pread(self._descriptor, size - self._position, self._position).splitlines()
            self._position = size
            with contextlib.suppress(ValueError):
                known_values.add(value for line in lines for value in json.loads(line))


def share_from_now_on() -> None:
    """Shares this process's secrets, and each later one as it is put into the environment."""
    if os.environ.get(settings.SECRETS_EXCHANGE):
        _share(known_values.current())
        _wrap_putenv()


@functools.cache
def _wrap_putenv() -> None:
    put = os.putenv

    @functools.wraps(put)
    def put_and_share(name: Any, value: Any) -> None:
        put(name, value)
        _share(known_values.add_variable(os.fsdecode(name), os.fsdecode(value)))

    os.putenv = put_and_share


def _share(values: frozenset[str]) -> None:
    if new := values - _shared:
        path = os.environ.get(settings.SECRETS_EXCHANGE, "")
        with tolerating(OSError):
            # Its owner may have ended, or have closed it and reused the number.
            if os.readlink(path).startswith(f"/memfd:{_NAME}"):
                with open(path, "a") as file:
                    file.write(json.dumps(list(new)) + "\n")
                _shared.update(new)
