"""Console logs, also a whole bug report pasted into a text file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from stepscope_app.importing.common.facts import Fact, Line, Note, Row, Skipped, Trouble
from stepscope_app.importing.common.source import Source
from stepscope_app.importing.readers.console import (
    deaths,
    error_lines,
    prefixes,
    result_blocks,
    tracebacks,
)
from stepscope_app.importing.readers.console.console_tables import Table
from stepscope_app.importing.readers.console.prefixes import MAIN, Speaker
from stepscope_app.importing.readers.console.screen import shown_lines
from stepscope_app.importing.readers.console.stamps import STAMP, Stamps, is_unclear

NAME = "console log"
DESCRIPTION = "console logs with times, errors or tables of iterations"

# They show which kinds of stamp a file has.
SAMPLED_LINES = 3000
MAX_SPEAKERS = 256
# A process that has printed nothing for this many lines has finished its traceback.
MAX_SILENCE = 1000


def recognises(source: Source) -> bool:
    return source.is_text


def read(source: Source) -> Iterator[Fact]:
    stamps = Stamps(_samples(source))
    log = _Log(stamps)
    for number, (text, is_whole) in enumerate(shown_lines(source), 1):
        speaker, written, rest = prefixes.split(text)
        stamp = written and stamps.read(written)
        is_error, may_be_trouble = error_lines.judge(text)
        log.feed(number, speaker, rest, stamp, is_whole, may_be_trouble)
        if log.found:
            yield from log.found
            log.found.clear()
        yield Line(number, text, stamp, is_error)
    log.finish()
    yield from log.found
    for note in (*stamps.notes.values(), *log.notes):
        yield Note(f"{source.name} {note}")


def _samples(source: Source) -> Iterator[re.Match[str]]:
    """The stamps of the first lines, and of all if those do not tell a day from a month."""
    found = (prefixes.split(text)[1] for text, _ in shown_lines(source))
    last = None
    for last in filter(None, itertools.islice(found, SAMPLED_LINES)):
        yield last
    if last is not None and is_unclear(last):
        yield from (stamp for stamp in found if stamp and stamp["date"] != last["date"])


class _Voice:
    """What one process is in the middle of printing."""

    def __init__(self, speaker: Speaker) -> None:
        self.speaker = speaker
        self.table = Table()
        self.tracebacks = tracebacks.Tracebacks(speaker)
        self.dumps = deaths.Dumps(speaker)
        self.last_line = 0

    def finish(self) -> list[Trouble]:
        return self.tracebacks.finish() + self.dumps.finish()


class _Log:
    """Hands each line to the readers of its process, and keeps what they find in order."""

    def __init__(self, stamps: Stamps) -> None:
        self.found: list[Fact] = []
        self.notes: list[str] = []
        self._stamps = stamps
        self._voices: dict[Speaker, _Voice] = {}
        self._busy: dict[_Voice, None] = {}  # those with a traceback or a dump under way
        self._result: result_blocks.ResultBlock | None = None
        self._leader: Speaker | None = None  # whose iterations count

    def feed(
        self,
        number: int,
        speaker: Speaker,
        text: str,
        stamp: float | None,
        is_whole: bool,
        may_be_trouble: bool,
    ) -> None:
        voice = self._voices.get(speaker) or self._meet(speaker)
        voice.last_line = number
        if self._result is not None and speaker is MAIN:
            if self._result.feed(text, is_whole):
                return
            self._end_result()
        if text[-1:] == ":" and (heading := result_blocks.HEADING.match(text)):
            self._end_result()
            self._result = result_blocks.ResultBlock(number, heading)
        if table := voice.table.feed(number, text, stamp, is_whole):
            self._table(speaker, table)
        if may_be_trouble or voice in self._busy:
            self._trouble(voice, number, text, stamp is not None)
        if self._busy and number % MAX_SILENCE == 0:
            self._settle([one for one in self._busy if number - one.last_line > MAX_SILENCE])

    def finish(self) -> None:
        self._end_result()
        for voice in self._voices.values():
            self._cut_off_table(voice)
        self._settle(list(self._busy))

    def _meet(self, speaker: Speaker) -> _Voice:
        if len(self._voices) >= MAX_SPEAKERS:
            oldest = min(self._voices, key=lambda one: self._voices[one].last_line)
            self._settle([self._voices.pop(oldest)])
        return self._voices.setdefault(speaker, _Voice(speaker))

    def _trouble(self, voice: _Voice, number: int, text: str, is_stamped: bool) -> None:
        if voice.dumps.takes(text):
            return
        if headline := deaths.headline(text):
            self._cut_off(voice)
            voice.dumps.begin(number, headline)
        elif death := deaths.death(number, text):
            self._cut_off(voice)
            self._settle(list(self._busy))
            self.found.append(death)
        else:
            was_busy = voice.tracebacks.is_busy
            self.found += voice.tracebacks.feed(number, text, is_stamped)
            if voice.tracebacks.is_busy and not was_busy:
                self._cut_off_table(voice)
            if voice.dumps.is_busy and (voice.tracebacks.is_busy or voice.dumps.is_over()):
                self.found += voice.dumps.finish()
        if voice.tracebacks.is_busy or voice.dumps.is_busy:
            self._busy[voice] = None
        else:
            self._busy.pop(voice, None)

    def _cut_off(self, voice: _Voice) -> None:
        self._cut_off_table(voice)
        self.found += voice.finish()

    def _cut_off_table(self, voice: _Voice) -> None:
        """Else it would come after the trouble, and pass for a sign that the program went on."""
        if table := voice.table.finish():
            self._table(voice.speaker, table, is_news=False)

    def _settle(self, voices: list[_Voice]) -> None:
        troubles = [trouble for voice in voices for trouble in voice.finish()]
        self.found += sorted(troubles, key=lambda trouble: trouble.first_line)
        for voice in voices:
            self._busy.pop(voice, None)

    def _end_result(self) -> None:
        result, self._result = self._result, None
        if result is not None:
            written = STAMP.match(result.date.strip("'\""))
            self._table(
                Speaker(result.trial), result.finish(written and self._stamps.read(written))
            )

    def _table(self, speaker: Speaker, table: Row | Skipped, is_news: bool = True) -> None:
        if isinstance(table, Row):
            if is_news and self._busy:
                self._settle([one for one in self._busy if not one.tracebacks.is_midway])
            if table.is_iteration:
                self._leader = self._leader or speaker
            if self._leader not in (None, speaker):
                first = self._leader and self._leader.label
                self.notes = [
                    "has the iterations of several trials or processes. Only those of"
                    f" {first or 'the main process'}, which come first, are shown."
                ]
                return
        self.found.append(table)
