"""What all env probes share: opening the recording, timing a call, and counting it only once."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from stepscope.probes.envs import accelerator
from stepscope.probes.envs.anomalies import Guard
from stepscope.probes.observations.source import Options, Source
from stepscope.probes.observations.track import Track
from stepscope.probes.process import crashes, session
from stepscope.store import schema
from stepscope.system import now

# Takes the call's result, start and end. May give another result, to truncate the episode.
Record = Callable[[Any, int, int], Any]


class _Nesting(threading.local):
    outer: Source | None = None  # the source whose call this thread is in


_nesting = _Nesting()


class Probe:
    """Stands between the program and an env. `intercepted` names the methods that it takes over."""

    __slots__ = (
        "__weakref__",
        "_outer",
        "_was_called",
        "_watched",
        "env",
        "guard",
        "options",
        "rows_per_call",
        "source",
    )

    intercepted: tuple[str, ...] = ("render", "close")

    def __init__(self, env: Any, options: Options) -> None:
        self.env = env
        self.source: Source | None = None
        self.rows_per_call = 1
        self._outer: Source | None = None
        self._was_called = False
        self._watched = now()
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options = options
        self.guard = None if options.on_anomaly is None else Guard(options.on_anomaly)
        if self.source is not None:
            self.source.close(env_closed=False)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if self.source is not None and self.source.is_in_call:  # a viewer thread, beside a step
            return self.env.render(*args, **kwargs)
        return self.call(schema.RENDER, self.env.render, args, kwargs, self.record_render)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        source = self.source
        if source is None or not source.is_open:
            return self.env.close(*args, **kwargs)
        try:
            return self.call(schema.OTHER, self.env.close, args, kwargs, self._record_other)
        finally:
            source.close()

    def call(
        self,
        kind: int,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        record: Record | None,
        started: int = 0,
    ) -> Any:
        """Without `record`, the call stays in flight until a later one that names it `started`."""
        self.before_call()
        outer = _nesting.outer
        source = self.source
        try:
            if outer is not None or self._outer is not None or not (source and source.is_open):
                source = self._source_for_call(outer)
            start = 0 if source is None else started or source.begin(kind, self.rows_per_call)
        except Exception as error:
            session.disable(error)
            source = None
        if source is None:
            return method(*args, **kwargs)
        if args and kind == schema.STEP:
            source.action = args[0]
        _nesting.outer = source
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            self.record_failure(error, kind, start)
            raise
        finally:
            _nesting.outer = outer
        end = now()
        if record is None:
            self.left_in_flight(start)
        elif source.is_open:
            try:
                result = record(result, start, end) or result
                self.after_call()
            except Exception as error:
                session.disable(error)
            except BaseException:
                source.cancel()
                raise
            if self.guard is not None:
                self.guard.react()
        return result

    def before_call(self) -> None:
        """Before a call that is recorded here, and not on the quick path."""

    def after_call(self) -> None:
        """After such a call was recorded."""

    def open(self, source: Source) -> None:
        """Begin the streams of a new source."""
        raise NotImplementedError

    def describe(self) -> tuple[int | None, dict[str, object]]:
        """The number of members if it is a vector env, and more facts for the source's event."""
        return None, {}

    def main_track(self) -> Track:
        raise NotImplementedError

    def left_in_flight(self, start: int) -> None:
        raise NotImplementedError

    def record_render(self, frame: Any, start: int, end: int) -> None:
        track = self.main_track()
        calls = track.source.calls
        if calls.words[calls.offset >> 3] != start:  # another thread stepped meanwhile
            return
        track.episode, was_reset = max(track.episode, 0), track.episode >= 0
        digest = track.look_at_render(frame, start)
        if self.guard is not None:
            self.guard.check(track, is_render=True)
        self._append(track, schema.RENDER, start, end, digest, track.flags)
        track.episode -= not was_reset

    def record_failure(self, error: BaseException, kind: int, start: int) -> None:
        self.before_call()
        source = self.source
        if source is None or not source.is_open:
            return
        with session.suppress_errors():
            self._record_other(None, start, now())
            if isinstance(error, Exception):
                track = self.main_track()
                episode, step = next_position(track, kind)
                crashes.record_exception(
                    source.recorder,
                    error,
                    "call",
                    source=source.id,
                    call=schema.CALL_NAMES[kind],
                    episode=episode,
                    step=step,
                )
                for keep_frames in source.on_failure:
                    keep_frames()

    def _record_other(self, result: Any, start: int, end: int) -> None:
        self._append(self.main_track(), schema.OTHER, start, end, 0, schema.NO_HASH)

    def _append(
        self, track: Track, kind: int, start: int, end: int, digest: int, flags: int
    ) -> None:
        track.source.calls.append(
            start, end, 0.0, digest, max(track.episode, 0), track.step, track.member,
            flags | schema.NO_REWARD, False, False, kind,
        )  # fmt: skip

    def _source_for_call(self, outer: Source | None) -> Source | None:
        """None where this call is not recorded. Of two watches on one env, the outer one counts."""
        if outer is None and not self._was_called:
            outer = _quick_caller()
        self._was_called = True
        if outer is not None and outer is not self.source:
            self._outer = outer
        if self._outer is not None and not self._outer.is_open:
            self._outer = None
        covering = self._outer if self._outer is not None and self._outer.is_in_call else None
        if covering is not None and self.guard is None:
            return None
        source = self.source
        if source is not None and source.is_covered and self._outer is None:
            source.close(env_closed=False)
        if source is None or not source.is_open:
            source = self._open_source()
        if source is not None and covering is not None and not source.is_covered:
            # It goes on recording for the sake of its `on_anomaly`, and readers leave it out.
            source.recorder.events.write("covered", source=source.id, by=covering.id)
            source.is_covered = True
        return source

    def _open_source(self) -> Source | None:
        recorder = session.active_recorder()
        if recorder is None:
            return None
        # Other envs take one careful call, in which they find out if they are inside this one.
        for other in list(recorder.sources):
            other.calls.limit = 0
        members, facts = self.describe()
        source = self.source = Source(
            recorder, self.options, members, watched=self._watched, **facts
        )
        self.open(source)
        weakref.finalize(self, source.close).atexit = False
        return source


def _quick_caller() -> Source | None:
    """The source whose quick call this thread is in. Those calls have no time to say so."""
    start = accelerator.call_in_flight()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not start:
        if frame.f_globals.get("__name__") == "stepscope.probes.envs.fast_path":
            start = frame.f_locals.get("start", 0)
        frame = frame.f_back
    recorder = session.active_recorder() if start else None
    sources = list(recorder.sources) if recorder else []
    return next((one for one in sources if one.call_start == start), None)


def next_position(track: Track, kind: int) -> tuple[int, int]:
    """The episode and step of a call of this kind that has begun."""
    if kind == schema.RESET:
        return track.episode + 1, 0
    return max(track.episode, 0), track.step + (kind == schema.STEP)
