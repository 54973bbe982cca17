"""Takes this process's stacks while it stands still. It needs no permission and no other package.

A thread gets the GIL mostly where others release it, so it cannot measure shares of time. In a
pause that does not matter. Native code that keeps the GIL gives one sample, as it returns.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType

from stepscope.probes.process.recorder import Recorder
from stepscope.store import stacks
from stepscope.store.open_phases import read_open_phases
from stepscope.store.stacks import NS_PER_TICK, Call, StackWriter
from stepscope.system import now

# A pause of twice this is always seen.
INTERVAL_SECONDS = 0.05
# Workers are many, and each wake costs. Their calls are sampled once they are this old.
WORKER_INTERVAL_SECONDS, MIN_CALL_AGE_NS = 0.125, 50_000_000
# To wake this much too late means that something kept the GIL.
MIN_DELAY_NS = 20_000_000
MAX_NODES = 20_000
# A program whose every update is a pause may write one row in this time, and save up for so many.
NS_PER_ROW, MAX_SAVED_ROWS = 1_000_000_000, 4000
# A stack that does not change is written when it has lasted as long again, up to this.
MIN_SPAN_NS, MAX_SPAN_NS = 1_000_000_000, 60_000_000_000


class _Span:
    """A thread's stay at one stack, which is written from `start` on."""

    def __init__(self, calls: list[Call], node: int, start: int) -> None:
        self.calls, self.node = calls, node
        self.first = self.start = self.end = start


class PauseSampler:
    """The watchdog calls `sample` every `interval` seconds."""

    def __init__(self, recorder: Recorder, is_worker: bool) -> None:
        self.interval = WORKER_INTERVAL_SECONDS if is_worker else INTERVAL_SECONDS
        self._recorder = recorder
        self._writer = StackWriter(recorder.folder, recorder.events, MAX_NODES)
        self._spans: dict[int, _Span] = {}
        self._progress = 0
        self._last = now()
        self._paid_until = 0
        self._is_closed = False

    def sample(self) -> None:
        before, at = self._last, now()
        self._last = at
        due, old = before + int(self.interval * 1e9), max(before, at - MIN_CALL_AGE_NS)
        is_late = at > due + MIN_DELAY_NS
        old = before if is_late or self._spans else old
        progress, threads, has_old_call = self._recorder.progress(old)
        is_still, self._progress = progress == self._progress, progress
        is_pause = progress and (is_still or has_old_call or is_late)
        if not is_pause or self._paid_until > at or self._is_closed:
            return self._write_all()
        since = before if is_still else old if has_old_call else due
        for ident, calls in _stacks_of({threading.main_thread().ident, *threads}).items():
            self._extend(ident, calls, since, at)
        return None

    def close(self) -> None:
        self._is_closed = True
        self._write_all()
        self._writer.close()

    def _extend(self, ident: int, calls: list[Call], since: int, at: int) -> None:
        is_main = ident == threading.main_thread().ident
        thread = stacks.MAIN_THREAD if is_main else stacks.thread_number(ident)
        span = self._spans.get(thread)
        if span is None or span.calls != calls or span.end != since:
            if span is not None:
                self._write(thread, span)
            phases = read_open_phases(self._recorder.folder)
            node = self._writer.node(calls, phases[-1][1] if phases else 0)
            span = self._spans[thread] = _Span(calls, node, since)
        span.end = at
        if at - span.start >= min(max(MIN_SPAN_NS, span.start - span.first), MAX_SPAN_NS):
            self._write(thread, span)

    def _write_all(self) -> None:
        while self._spans:
            self._write(*self._spans.popitem())

    def _write(self, thread: int, span: _Span) -> None:
        if ticks := (span.end - span.start) // NS_PER_TICK:
            self._writer.write(span.start, self._recorder.pid, thread, 0, [(ticks, span.node)])
            earliest = span.end - MAX_SAVED_ROWS * NS_PER_ROW
            self._paid_until = max(self._paid_until or earliest, earliest) + NS_PER_ROW
        span.start = span.end


def _stacks_of(threads: set[int | None]) -> dict[int, list[Call]]:
    frames = sys._current_frames()
    # This very frame must go: with it they would be a cycle, which keeps the program's locals.
    del frames[threading.get_ident()]
    return {ident: _calls(frame) for ident, frame in frames.items() if ident in threads}


def _calls(innermost: FrameType) -> list[Call]:
    calls = []
    frame: FrameType | None = innermost
    while frame is not None:
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)
        calls.append((name, code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return calls[::-1]
