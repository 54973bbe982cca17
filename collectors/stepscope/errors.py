"""The errors and warnings that stepscope gives its users."""

from __future__ import annotations

import sys
import warnings

from stepscope.interruptions import pass_on_interruption, tolerating


class StepscopeError(Exception):
    """A problem the user can fix. The message is one line: the cause, then the remedy."""


class UsageError(StepscopeError, TypeError, ValueError):
    """A call with an argument of the wrong type or value."""


class IsolatedEnvError(StepscopeError):
    """An exception in the process of an isolated env, with its type and message as text."""

    def __init__(self, description: str, remote_traceback: str = "") -> None:
        super().__init__(description)
        self.remote_traceback = remote_traceback
        self.__cause__ = Exception(f'\n"""\n{remote_traceback}"""')


class StepscopeWarning(RuntimeWarning):
    """The recorder has a problem of its own, or `on_anomaly="warn"` saw one."""


_warned_topics: set[str] = set()


def warn(message: str) -> None:
    """Issues a `StepscopeWarning`. It never raises."""
    try:
        warnings.warn_explicit(message, StepscopeWarning, "stepscope", 0)
    except Exception:
        pass_on_interruption()
        # Under `-W error` the warning is raised, which must not end the training.
        with tolerating(Exception):
            print(f"stepscope: {message}", file=sys.stderr)


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned_topics:
        _warned_topics.add(topic)
        warn(message)


def forget_warnings() -> None:
    """Forgets what `warn_once` has said, so that a new run warns again."""
    _warned_topics.clear()


def describe(error: BaseException) -> str:
    """Returns one line for an error, even one whose `__str__` is broken."""
    try:
        text = " ".join(str(error).split())
    except Exception:
        pass_on_interruption()
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
