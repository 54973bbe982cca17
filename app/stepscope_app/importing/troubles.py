"""Writes the tracebacks and deaths that a log shows as the events that a recorder would have."""

from __future__ import annotations

import itertools
from collections import deque

from stepscope.store import layout
from stepscope.store.layout import Json
from stepscope_app.importing.common.facts import Trouble
from stepscope_app.importing.common.writer import ProcessWriter, RunWriter, nanoseconds

# The first and the last this many: a loop that fails for ever says nothing new.
MAX_KEPT = 100
ENDING_SECONDS = 120
MAX_STACK_CHARS = 20_000


class Troubles:
    """Whether one ended its process is known only once it is clear that no progress followed."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._found: list[tuple[float, Trouble]] = []
        self._outlived: dict[float, bool] = {}  # whether the program had to start again
        self._first_heard: float | None = None  # since the latest
        self._lately_heard: deque[float] = deque(maxlen=MAX_KEPT)

    def add(self, trouble: Trouble, moment: float) -> None:
        if trouble.pid is not None and any(
            _is_same(trouble, earlier) and then not in self._outlived
            for then, earlier in self._found[-MAX_KEPT:]
        ):
            return  # Ray shows a worker's exception in its output, and again in the driver's.
        if len(self._found) >= 2 * MAX_KEPT:
            self._outlived.pop(self._found.pop(MAX_KEPT)[0], None)
        self._found.append((moment, trouble))
        # A traceback is known to be whole only some lines after its end.
        later = [one for one in self._lately_heard if one > moment]
        self._first_heard = later[0] if later else None
        if later:
            self.heard(later[-1])

    def heard(self, moment: float) -> None:
        """An ordinary line with a time. A program that is ending prints a few, but not for long."""
        self._lately_heard.append(moment)
        if self._found and self._found[-1][1].kind == "exception":
            self._first_heard = moment if self._first_heard is None else self._first_heard
            if moment - self._first_heard > ENDING_SECONDS:
                self.went_on(is_restart=False)

    def went_on(self, is_restart: bool) -> None:
        for moment, _ in itertools.takewhile(
            lambda one: one[0] not in self._outlived, reversed(self._found)
        ):
            self._outlived[moment] = is_restart

    def write(self) -> None:
        labels: dict[int, str] = {}
        deaths: dict[ProcessWriter, list[tuple[float, Trouble]]] = {}
        for number, (moment, trouble) in enumerate(self._found):
            is_outlived = moment in self._outlived
            label = trouble.worker
            if label is None and self._outlived.get(moment):
                label = "earlier trainer"
            elif label is not None and trouble.pid is not None:
                label = labels.setdefault(trouble.pid, label)
            is_survived = is_outlived and label is None
            # Windows also logs native exceptions that are then handled.
            if is_survived and trouble.stack.startswith("Windows"):
                continue
            if is_survived and trouble.kind in ("crash", "exit"):
                label = "helper"
            process = self._writer.main
            if label is not None:
                process = self._writer.worker(label, trouble.pid, moment)
            if trouble.kind in ("exception", "thread"):
                _write_exception(process, trouble, moment, number, is_survived)
            elif trouble.kind == "hang":
                _write_hang(process, trouble, moment, is_outlived)
            else:
                deaths.setdefault(process, []).append((moment, trouble))
        for process, accounts in deaths.items():
            _write_death(process, accounts)


def _is_same(one: Trouble, other: Trouble) -> bool:
    return bool(one.type) and all(
        getattr(one, field) == getattr(other, field) for field in ("pid", "type", "message")
    )


def _write_exception(
    process: ProcessWriter, trouble: Trouble, moment: float, number: int, is_survived: bool
) -> None:
    process.events.write(
        "exception",
        nanoseconds(moment),
        type=trouble.type or "an exception",
        message=trouble.message[:1000] if trouble.type else "its traceback is cut short",
        traceback=trouble.stack[-MAX_STACK_CHARS:],
        where="thread" if is_survived or trouble.kind == "thread" else "uncaught",
        identity=number,
    )


def _write_hang(process: ProcessWriter, trouble: Trouble, moment: float, has_ended: bool) -> None:
    at, stack = nanoseconds(moment), trouble.stack[:MAX_STACK_CHARS]
    process.events.write("dump", at, stack=stack, text=trouble.message, outlived=has_ended)


def _write_death(process: ProcessWriter, accounts: list[tuple[float, Trouble]]) -> None:
    """One death may be told by a dump, a shell and a scheduler, and again in a report's title."""
    dumps = [one for one in accounts if one[1].kind == "crash"]
    moment = accounts[0][0]
    if dumps:
        moment, dump = max(dumps, key=lambda one: ('File "' in one[1].stack, one[0]))
        stack = dump.stack[:MAX_STACK_CHARS].encode(errors="replace")
        (process.folder / layout.CRASH_FILE).write_bytes(stack)
    codes = [one.code for then, one in accounts if then >= moment and one.code is not None]
    is_out_of_memory = any(one.is_out_of_memory for _, one in accounts)
    notes = [one.message for _, one in accounts if one.kind == "exit"]
    facts: Json = {"is_out_of_memory": is_out_of_memory, "note": notes[-1][:300] if notes else None}
    # A launcher's plain exit code says less than a signal.
    code = min(codes, key=lambda code: 0 < code < 256, default=None)
    process.events.write(
        "ended", nanoseconds(moment), pid=process.pid, birth=None, code=code, **facts
    )
