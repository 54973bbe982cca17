"""The fault handler's dumps, and what shells, schedulers and editors say when a program dies."""

from __future__ import annotations

import re

from stepscope.runinfo.ends import SHELL_SIGNAL_BASE
from stepscope_app.importing.common.facts import Trouble
from stepscope_app.importing.readers.console.prefixes import Speaker

MAX_LINES = 2000
MAX_STRAY_LINES = 3

# Any line that begins a dump or tells of a death has one of these, in lower case.
OPENINGS = (
    r"fatal |timeout \(|killed|terminated|abort|segmentation f|bus error|illegal |floating.point e"
    r"|exit code|oom.kill|cancelled at|out of memory"
)

_HEADLINE = re.compile(
    r"(?:Fatal Python error|Windows fatal exception): .+|(?P<hang>Timeout \([\d:.]{7,20}\)!)$"
)
_OF_A_DUMP = re.compile(
    r"(?P<frame>File [\"?]|Binary file |<no Python frame>|Garbage-collecting|\.\.\.$)"
    r"|(?P<thread>(?:Current t|T)hread 0x|Stack \(most recent)"
    r"|Extension modules:|Python runtime state:|Current thread's C stack"
)
# Linux's numbers, as everywhere in a run.
_SIGNALS = {
    "illegal instruction": 4, "illegal hardware instruction": 4, "aborted": 6, "abort trap": 6,
    "abort": 6, "bus error": 7, "floating point exception": 8, "killed": 9, "out of memory": 9,
    "segmentation fault": 11, "terminated": 15,
}  # fmt: skip
_BY_A_SHELL = re.compile(
    r"(?P<shell>\S{1,300}: (?:line )?\d+: +\d+ |\[\d+\][-+ ]+(?:\d+ +)?|zsh: "
    r"|srun: error: \S+ tasks? [\d,-]+: )?"
    rf"(?P<words>{'|'.join(_SIGNALS)})(?P<detail>(?:: \d+)?(?: +\(core dumped\))?)(?(shell)\b|$)",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"Detected \d{1,9} oom.kill event|[Oo]ut of memory: Kill(?:ed)? process"
)
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S{1,40} ON \S{1,200} CANCELLED AT ")
_BY_PYCHARM = re.compile(
    r"Process finished with exit code (-?\d{1,10})(?: \(interrupted by signal (\d\d?))?"
)


class Dumps:
    """The dump that one process is printing."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker
        self._open: Trouble | None = None
        self._lines: list[str] = []
        self._strays = 0
        self._needs_frames = False

    @property
    def is_busy(self) -> bool:
        return self._open is not None

    def takes(self, text: str) -> bool:
        """Whether the line is part of the open dump."""
        bare = text.strip()
        if self._open is None or not bare:
            return self._open is not None
        if line := _OF_A_DUMP.match(bare):
            if len(self._lines) < MAX_LINES:
                self._lines += [f"  {bare}"] if line["frame"] else ["", bare]
            self._needs_frames, self._strays = False, 0
            return True
        # A process that is dying may fault once more.
        is_repeat = self._open.kind == "crash" and bare == self._lines[0]
        return is_repeat and not self._strays

    def is_over(self) -> bool:
        """To be asked at each line that it did not take."""
        self._strays += 1
        return self._strays > MAX_STRAY_LINES

    def begin(self, number: int, headline: re.Match[str]) -> None:
        kind, message = ("hang", headline[0]) if headline["hang"] else ("crash", "")
        label, pid = self._speaker
        self._open = Trouble(kind, number, message=message, worker=label, pid=pid)
        self._lines, self._strays = [headline[0]], 0
        # In mid-line it may follow a progress bar, or be quoted in a sentence.
        self._needs_frames = bool(headline.string[: headline.start()].strip())

    def finish(self) -> list[Trouble]:
        dump, self._open = self._open, None
        if dump is None or self._needs_frames:
            return []
        return [dump._replace(stack="\n".join(self._lines) + "\n")]


def headline(text: str) -> re.Match[str] | None:
    return _HEADLINE.search(text)


def death(number: int, text: str) -> Trouble | None:
    bare = text.strip()
    if _OUT_OF_MEMORY.search(bare):
        return Trouble("exit", number, message=bare, code=-9, is_out_of_memory=True)
    code, is_out_of_memory = None, False
    if _CANCELLED.search(bare):
        code = -_SIGNALS["terminated"]
    elif note := _BY_PYCHARM.match(bare):
        code = _exit_code(int(note[1]), note[2])
    elif (note := _BY_A_SHELL.match(bare)) and note["words"].isascii():
        words = note["words"].lower()
        # By itself such a word may be the program's own.
        is_plain = bare in ("Killed", "Terminated", "Aborted", "Bus error", "Illegal instruction")
        if note["shell"] or note["detail"] or is_plain or words == "segmentation fault":
            code, is_out_of_memory = -_SIGNALS[words], words == "out of memory"
    if not code:
        return None
    return Trouble("exit", number, message=bare, code=code, is_out_of_memory=is_out_of_memory)


def _exit_code(code: int, signal: str | None) -> int:
    if signal is not None:
        return -int(signal)
    if code == -1:  # the Stop button on Windows
        return -_SIGNALS["killed"]
    if code < -SHELL_SIGNAL_BASE:  # a Windows status, printed with a sign
        return code % 2**32
    return SHELL_SIGNAL_BASE - code if 0 < code - SHELL_SIGNAL_BASE <= 15 else code
