"""Writes the facts of one file into a run."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from stepscope import words
from stepscope.store import schema
from stepscope_app.importing.common.clock import MAX_SECONDS, Clock, Lap
from stepscope_app.importing.common.facts import Begin, Episode, Line, Note, Row, Skipped, Trouble
from stepscope_app.importing.common.frameworks import TUNE_PREFIX
from stepscope_app.importing.common.writer import Rows, RunWriter, nanoseconds
from stepscope_app.importing.survey import Survey
from stepscope_app.importing.troubles import Troubles

MAX_NAMES = 10_000
SKIPPED_ROWS_NAMED = 3
RECENT_LINES = 5000
# Lines that share a time, or have none, are set this far apart to keep their order.
TICK_SECONDS = 1e-6
# Means of parts that fill less of an iteration than this are of something shorter.
MIN_SHARE_OF_MEANS = 0.5
ITERATION = "iteration"


@dataclass
class Shared:
    """What the files of one run have written so far."""

    writer: RunWriter
    is_timed: bool  # If no file has a time, the numbers of lines and rows stand in for it.
    start: float = math.inf
    end: float = -math.inf
    names: set[str] = field(default_factory=set)
    reward: str | None = None
    ends_by_steps: dict[int, float] | None = None  # of the iterations, if other files need them


class Transcript:
    """`shift` takes the file's clock to the run's. `leads` says that its iterations count."""

    def __init__(self, shared: Shared, survey: Survey, shift: float, leads: bool) -> None:
        self._shared, self._survey, self._shift, self._leads = shared, survey, shift, leads
        self._writer = writer = shared.writer
        self.clock = Clock(survey.origin)
        self.episodes = self.episode_steps = self.rows = self.skipped = 0
        self._signals, self._laps = writer.main.rows("signals"), writer.main.rows("iterations")
        self._episodes: Rows | None = None
        self._lines, self._errors = writer.console(), writer.console()
        self._troubles = Troubles(writer)
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_LINES)
        self._taken = set(shared.names)
        self._first_skipped: list[Skipped] = []
        self._position = 0

    def write(self) -> None:
        if self._survey.is_timed:
            self._note(self._survey.origin + self._shift)
        for fact in self._survey.format.read(self._survey.source):
            match fact:
                case Line():
                    self._line(fact)
                case Row():
                    self._row(fact)
                case Episode():
                    self._episode(fact)
                case Begin():
                    self.clock.begin(fact.stamp)
                case Trouble():
                    self._troubles.add(fact, self._just_before(fact.first_line))
                case Skipped():
                    self.skipped += 1
                    if self.skipped <= SKIPPED_ROWS_NAMED:
                        self._first_skipped.append(fact)
                case Note():
                    self._writer.notes.append(fact.text)
        self._troubles.write()
        self._writer.main.flush()
        if self.skipped:
            reasons = [f"line {line:,}, since {reason}" for line, reason in self._first_skipped]
            more = "; and more" if self.skipped > len(reasons) else ""
            rows = words.count(self.skipped, "row")
            self._writer.skipped.append(
                f"Skipped {rows} of {self._survey.source.name}: {'; '.join(reasons)}{more}."
            )

    @property
    def _now(self) -> float:
        return self._shift + (self.clock.now if self._shared.is_timed else self._position)

    def _note(self, moment: float) -> float:
        shared = self._shared
        shared.start, shared.end = min(shared.start, moment), max(shared.end, moment)
        return moment

    def _line(self, line: Line) -> None:
        self.clock.stamp(line.stamp)
        self._position, self.rows = line.number, self.rows + 1
        moment = self._now
        if self._recent and moment - self._recent[-1][1] < TICK_SECONDS / 2:
            is_earlier = line.stamp is not None and self._recent[-1][1] - moment > 1
            moment = moment if is_earlier else self._recent[-1][1] + TICK_SECONDS
        self._recent.append((line.number, self._note(moment)))
        if line.stamp is not None and not line.is_error:
            self._troubles.heard(moment)
        log = self._errors if line.is_error else self._lines
        log.write(nanoseconds(moment), "both", line.text)

    def _just_before(self, number: int) -> float:
        """What was printed before a traceback are the last words, and the traceback is not."""
        moment = max(self._now, self._recent[-1][1] + TICK_SECONDS if self._recent else 0)
        for line, time in reversed(self._recent):
            if line < number:
                break
            moment = time
        return moment

    def _row(self, row: Row) -> None:
        lap = self.clock.row(row)
        self._survey.framework = row.framework.name if row.framework else self._survey.framework
        if not self._recent:
            self._position, self.rows = self._position + 1, self.rows + 1
        moment: float | None = self._now
        if lap is not None:
            self._troubles.went_on(lap.is_restart)
        if self._leads and lap is not None:
            self._lap(lap, row, self._now)
        elif self._survey.iterations and not (self._leads or self._survey.is_dated):
            moment = (self._shared.ends_by_steps or {}).get(self.clock.steps or -1)
        if moment is not None:
            self._metrics(row.values, self._note(moment))
            if self._shared.reward is None and row.framework is not None:
                self._shared.reward = row.framework.column("reward", row.values)

    def _metrics(self, values: dict[str, float], moment: float) -> None:
        at, names = nanoseconds(moment), self._shared.names
        for name, value in values.items():
            name = name.removeprefix(TUNE_PREFIX)
            if name not in self._taken and (name in names or len(names) < MAX_NAMES):
                names.add(name)
                self._signals.append(
                    at, at, value, self._writer.name_id(name), 0, 0, 0, schema.METRIC
                )

    def _lap(self, lap: Lap, row: Row, end: float) -> None:
        parts = row.framework.seconds_of_parts(row.values) if row.framework else {}
        seconds = lap.seconds
        if seconds is None and parts and row.framework and not row.framework.has_averaged_parts:
            seconds = sum(parts.values())
        seconds = seconds if self._shared.is_timed and (seconds or 0) < MAX_SECONDS else None
        start = self._note(max(0.0, end - (seconds or 0.0)))
        first, last = nanoseconds(start), nanoseconds(start) + nanoseconds(seconds or 0.0)
        flags = schema.NO_DURATION if seconds is None else 0
        flags |= schema.RESTART if lap.is_restart else 0
        steps = math.nan if lap.steps is None else lap.steps
        self._laps.append(first, last, steps, lap.number, flags, b"", schema.ROW)
        if lap.is_restart:
            self._writer.main.events.write("mark", first, text="the counters begin again")
        if self._shared.ends_by_steps is not None and self.clock.steps is not None:
            self._shared.ends_by_steps[self.clock.steps] = end
        if seconds:
            self._phase(ITERATION, first, last, 0)
            total = sum(parts.values())
            if row.framework and row.framework.has_averaged_parts:
                parts = parts if total >= MIN_SHARE_OF_MEANS * seconds else {}
            for name, part in parts.items():
                length = nanoseconds(part * seconds / max(seconds, total))
                self._phase(name, first, first + length, 1)
                first += length

    def _phase(self, name: str, start: int, end: int, depth: int) -> None:
        self._signals.append(
            start, end, math.nan, self._writer.name_id(name), 0, depth, 0, schema.PHASE
        )

    def _episode(self, episode: Episode) -> None:
        if self._episodes is None:
            source = self._writer.main.open_stream(self._stream_name(), self._now)
            self._episodes = self._writer.main.rows("episodes", source)
        start = self._now
        if self.clock.elapse(episode.elapsed):
            self._writer.main.events.write("mark", nanoseconds(start), text="the time begins again")
        end = self._note(self._now)
        self._episodes.append(
            *(nanoseconds(start), nanoseconds(end), episode.reward, self.episodes, episode.length),
            *(0, 0, False, False, schema.ROW),
        )
        self._metrics(episode.extras, end)
        self.episodes, self.rows = self.episodes + 1, self.rows + 1
        self.episode_steps += episode.length

    def _stream_name(self) -> str:
        """0.monitor.csv is "train/0", and eval/monitor.csv is "eval"."""
        path = PurePosixPath(self._survey.source.name)
        own = path.stem.lower().removesuffix("monitor").rstrip("._-")
        folder = "train" if path.parent.name in ("", "monitor", "monitors") else path.parent.name
        return f"{folder}/{own}" if own.isdecimal() else folder
