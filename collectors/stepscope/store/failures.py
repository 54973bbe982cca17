"""Which ends and exceptions are failures, and which of them only echo an earlier one."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepscope.store.events import Event
from stepscope.store.processes import End, Process, exception_line
from stepscope.store.record import Position, RunRecord

# What a process raises when another one has gone away.
_ECHOES = (
    "EOFError", "BrokenPipeError", "ConnectionResetError", "ConnectionRefusedError",
    "BrokenProcessPool", "ActorDiedError", "RayActorError",
)  # fmt: skip
# Deaths are noticed a little late, so an echo can seem to come this long before its cause.
_NOTICE_SECONDS = 0.5
# A process that goes within this time of a failure elsewhere was taken down by it.
_AFTERMATH_SECONDS = 10.0


@dataclass(eq=False)
class Failure:
    process: Process
    end: End  # for an exception that the process survived, one made up for it
    time: float
    is_fatal: bool
    position: Position | None
    echoes: list[Failure] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.process.title} {self.end}" + (f" {self.position}" if self.position else "")


def find_failures(record: RunRecord) -> list[Failure]:
    """The first causes, in order of time, each with its echoes."""
    with_streams = {stream.process for stream in record.streams.values()}
    failures = []
    for process in record.processes:
        failures.extend(_survived_exceptions(record, process))
        if _has_failed(record, process, process in with_streams):
            position = _position_of(record, process, process.end.exception)
            known_times = (process.end.time, position.since if position else None, process.start)
            time = next(time for time in known_times if time is not None)
            failures.append(Failure(process, process.end, time, True, position))
    failures.sort(key=lambda failure: failure.time + _NOTICE_SECONDS * _is_echo_type(failure))
    causes: list[Failure] = []
    for failure in failures:
        cause = next((cause for cause in reversed(causes) if _echoes(failure, cause)), None)
        (causes if cause is None else cause.echoes).append(failure)
    return causes


def _has_failed(record: RunRecord, process: Process, has_streams: bool) -> bool:
    kind = process.end.kind
    if kind in ("running", "clean", "interrupted"):
        return False
    if kind in ("crash", "out_of_memory", "exception") or process.leads:
        return True
    position = record.position(process) if has_streams else None
    is_in_call = position is not None and position.in_flight and position.call != "close"
    is_missed = _is_missed(record, process)
    if kind == "terminated":  # how pools and vector envs shut their workers down
        return is_missed and (has_streams or process.label.startswith("worker"))
    if kind == "unknown":
        return is_missed if process.label.startswith("worker") else False
    has_open_env = any(
        stream.process is process and (stream.shown_as or stream).closed is None
        for stream in record.streams.values()
    )
    is_torn_down = any(
        abs((leader.end.time or 0) - (process.end.time or 0)) < 2 * _NOTICE_SECONDS
        for leader in record.processes
        if leader.leads and leader.end.kind in ("clean", "interrupted")
    )
    return (
        is_missed
        or ((has_open_env or is_in_call) and not is_torn_down)
        or _is_awaited(record, process)
    )


def _is_missed(record: RunRecord, process: Process) -> bool:
    """Whether another process raised an error about a lost connection right after this end."""
    ended = process.end.time
    return ended is not None and any(
        event["type"] in _ECHOES
        and -_NOTICE_SECONDS < event["time"] - ended < _AFTERMATH_SECONDS
        and event["process"] is not process
        and not _was_sent_away_later(process, event)
        for event in record.events("exception")
    )


def _was_sent_away_later(process: Process, echo: Event) -> bool:
    """After an echo the trainer shuts the other workers down, and they are not its cause."""
    reported = process.last("child_exit")
    if any(event["event"] == "child_exit" for event in echo["process"].events if echo["process"]):
        return reported is None
    is_shutdown = process.end.kind in ("terminated", "unknown")
    return is_shutdown and reported is None and (process.end.time or 0) > echo["time"]


def _is_awaited(record: RunRecord, process: Process) -> bool:
    """A simulator that was killed just before the trainer began to wait for ever."""
    ended = process.end.time or 0
    return process.end.kind == "killed" and any(
        abs((stall["since"] + stall["host"].clock_offset) / 1e9 - ended) < _NOTICE_SECONDS
        for stall in record.events("stall")
    )


def _survived_exceptions(record: RunRecord, process: Process) -> list[Failure]:
    """One for each exception, however many levels recorded it on its way up."""
    fatal = process.end.exception
    failures: list[Failure] = []
    previous: Event | None = None
    for event in process.events:
        if event["event"] == "exception":
            is_known = (
                previous is not None and _is_same(event, previous) and event["where"] != "call"
            ) or (
                fatal is not None
                and _is_same(event, fatal)
                and fatal["time"] - event["time"] < _AFTERMATH_SECONDS
            )
            if not is_known and event["type"] not in ("KeyboardInterrupt", "SystemExit"):
                end = End("exception", event["time"], stack=event["traceback"], exception=event)
                failures.append(
                    Failure(
                        process, end, event["time"], False, _position_of(record, process, event)
                    )
                )
            previous = event
    return failures


def _is_same(one: Event, other: Event) -> bool:
    return all(one.get(key) == other.get(key) for key in ("identity", "type", "message"))


def _position_of(record: RunRecord, process: Process, exception: Event | None) -> Position | None:
    raised_in_call = [
        event
        for event in process.events
        if exception and event["event"] == "exception" and event["where"] == "call"
        and _is_same(event, exception) and event["time"] <= exception["time"]
    ]  # fmt: skip
    event = raised_in_call[-1] if raised_in_call else {}
    stream = record.streams.get(event.get("source", 0))
    if stream is not None and all(isinstance(event.get(key), int) for key in ("episode", "step")):
        return Position(
            stream, str(event.get("call")), True, event["episode"], event["step"], event["time"]
        )
    position = record.position(process)
    is_later = exception is not None and position is not None and position.since > exception["time"]
    return None if is_later and position and position.call != "close" else position


def _is_echo_type(failure: Failure) -> bool:
    return failure.end.exception is not None and failure.end.exception["type"] in _ECHOES


def _echoes(failure: Failure, cause: Failure) -> bool:
    exception, original = failure.end.exception, cause.end.exception
    if failure.process is cause.process:
        # An error raised while an earlier one was handled carries that one in its traceback.
        return bool(
            exception
            and original
            and failure.is_fatal
            and original["type"] != exception["type"]
            and exception_line(original)[:100] in exception["traceback"]
        )
    if _is_echo_type(failure):
        return cause.is_fatal or failure.time - cause.time < _AFTERMATH_SECONDS
    if exception is not None and original is not None:
        is_passed_up = failure.process.pid == cause.process.parent or failure.process.leads
        return is_passed_up and exception["type"] == original["type"]
    is_soon = failure.time - cause.time < _AFTERMATH_SECONDS
    is_shell = failure.process.role == "command" and failure.end.kind == "exit_code"
    is_taken_along = failure.end.kind == cause.end.kind and cause.end.kind in (
        "killed",
        "terminated",
    )
    follows_leader = cause.process.leads and failure.end.kind in (
        "killed",
        "terminated",
        "unknown",
        "exit_code",
    )
    return cause.is_fatal and is_soon and (is_shell or follows_leader or is_taken_along)
