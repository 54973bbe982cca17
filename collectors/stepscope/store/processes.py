"""A run's processes, and how each one ended."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.store import layout
from stepscope.store.events import Event
from stepscope.store.layout import Host

# By number, because a run may be read on another system than the one that recorded it.
_SIGNALS = {
    1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS",
    8: "SIGFPE", 9: "SIGKILL", 10: "SIGUSR1", 11: "SIGSEGV", 12: "SIGUSR2", 13: "SIGPIPE",
    14: "SIGALRM", 15: "SIGTERM", 24: "SIGXCPU", 25: "SIGXFSZ", 31: "SIGSYS",
}  # fmt: skip
FATAL_SIGNALS = ("SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGSEGV", "SIGSYS")
_FAULTHANDLER_WORDS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
FAULT_HEADLINE = re.compile(r"(?:Fatal Python error|Windows fatal exception): (.+)")
_WINDOWS_FAULTS = 0xC0000000  # exit codes from here up are unhandled native exceptions

STATUS_OF_END = {
    "running": "running",
    "clean": "finished",
    "exception": "failed",
    "exit_code": "failed",
    "crash": "crashed",
    "out_of_memory": "killed",
    "killed": "killed",
    "terminated": "killed",
    "interrupted": "interrupted",
    "unknown": "lost",
}


@dataclass(frozen=True)
class End:
    kind: str  # a key of STATUS_OF_END
    time: float | None = None
    code: int | None = None
    signal: str | None = None
    stack: str = ""
    exception: Event | None = None
    oom_kills: list[int] | None = None  # the kernel's counter before and after

    def __str__(self) -> str:
        if self.exception is not None and self.kind == "exception":
            return f"raised {exception_line(self.exception)}"
        return {
            "running": "is running",
            "clean": "ended cleanly",
            "exit_code": f"exited with code {self.code}",
            "crash": f"crashed with {self.signal}",
            "out_of_memory": "was killed, probably for lack of memory",
            "killed": "was killed by SIGKILL",
            "terminated": f"was ended by {self.signal}",
            "interrupted": "was interrupted with Ctrl-C",
        }.get(self.kind, "ended without a trace")


@dataclass(eq=False)
class Process:
    host: Host
    pid: int
    birth: int | None
    start: float
    parent: int | None = None
    name: str = "python"
    command: list[str] = field(default_factory=list)
    role: str | None = None  # None for one that only the monitor knows of, such as a simulator
    rank: str | None = None
    label: str = ""
    is_interactive: bool = False
    descriptor_limit: int | None = None
    folders: list[Path] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    end: End = End("running")

    @property
    def leads(self) -> bool:
        return self.role in ("leader", "command")

    @property
    def title(self) -> str:
        return f"{'the ' if self.label == 'trainer' else ''}{self.label} (pid {self.pid})"

    def last(self, kind: str) -> Event | None:
        return next((event for event in reversed(self.events) if event["event"] == kind), None)

    def text_of(self, file_name: str) -> str:
        paths = (folder / file_name for folder in self.folders)
        return "".join(_read_text(path) for path in paths).strip()


def exception_line(exception: Event) -> str:
    message = exception["message"]
    message = message if len(message) <= 200 else message[:199] + "…"
    return f"{exception['type']}: {message}" if message else str(exception["type"])


def fault_name(words: str) -> str:
    return _FAULTHANDLER_WORDS.get(words.strip(), words.strip())


def decide_end(process: Process, is_alive: bool) -> End:
    exits = [event for event in process.events if event["event"] in ("ended", "child_exit")]
    code = next((event["code"] for event in exits if event["code"] is not None), None)
    oom_kills = next((event["oom_kills"] for event in exits if event.get("oom_kills")), None)
    exiting, finished = process.last("exiting"), process.last("finished")
    fatal = [
        event
        for event in process.events
        if event["event"] == "exception" and event["where"] in ("uncaught", "run")
    ]
    times = [event["time"] for event in (*fatal[-1:], finished, exiting, *exits) if event]
    time = min(times, default=None)
    if finished is not None:
        kind = {"finished": "clean", "failed": "exit_code"}.get(finished["status"], "interrupted")
        if fatal and kind == "exit_code" and fatal[-1]["type"] != "SystemExit":
            return End("exception", time, code, None, fatal[-1]["traceback"], fatal[-1])
        return End(kind, time, code if code is not None or kind != "exit_code" else 1)
    if is_alive and not exits:
        return End("running")

    dump = process.text_of(layout.CRASH_FILE)
    headlines = list(FAULT_HEADLINE.finditer(dump))
    signal = _SIGNALS.get(-code, f"signal {-code}") if code is not None and code < 0 else None
    # Windows also logs native exceptions that are then handled, so a dump alone proves nothing.
    died_of_dump = headlines and (code >= _WINDOWS_FAULTS if code is not None else exiting is None)
    if signal in FATAL_SIGNALS or died_of_dump or (code or 0) >= _WINDOWS_FAULTS:
        name = signal or (fault_name(headlines[-1][1]) if headlines else f"code {code:#x}")
        stack = dump[headlines[-1].start() :] if headlines else dump
        return End(
            "crash", min((event["time"] for event in exits), default=time), code, name, stack
        )
    if fatal and code != 0:
        kind = "interrupted" if fatal[-1]["type"] == "KeyboardInterrupt" else "exception"
        return End(kind, time, code, signal, fatal[-1]["traceback"], fatal[-1])
    sigterm_stack = process.text_of(layout.SIGTERM_FILE)
    if oom_kills and (signal == "SIGKILL" or (code is None and not exiting and not sigterm_stack)):
        return End("out_of_memory", time, code, "SIGKILL", oom_kills=oom_kills)
    if signal is not None:
        kind = {"SIGKILL": "killed", "SIGINT": "interrupted"}.get(signal, "terminated")
        return End(kind, time, code, signal, sigterm_stack)
    if code is None and exiting is not None:
        requested = exiting.get("code")
        code = requested if isinstance(requested, int) else 0
    if code is not None:
        return End("exit_code" if code else "clean", time, code)
    if sigterm_stack:
        return End("terminated", time, None, "SIGTERM", sigterm_stack)
    return End("unknown", time)


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes()[-100_000:].decode(errors="replace")
    except OSError:
        return ""
