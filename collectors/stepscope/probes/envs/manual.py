"""`stepscope.stream`: records a loop that has no env object."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from stepscope.errors import UsageError
from stepscope.probes.envs.anomalies import Reaction
from stepscope.probes.envs.env_kinds import UNKNOWN
from stepscope.probes.envs.single import SingleProbe
from stepscope.probes.observations.source import Options
from stepscope.probes.process import session
from stepscope.probes.watch import check_options
from stepscope.store import schema
from stepscope.system import now


class _ManualProbe(SingleProbe):
    __slots__ = ("started",)

    def left_in_flight(self, start: int) -> None:
        self.started = start


class Stream:
    """Tell it of each reset and step. Put the simulator's own call in `timed`, for its duration."""

    def __init__(self, options: Options) -> None:
        self._probe = _ManualProbe(None, options)
        self._probe.started = 0
        self._span: tuple[int, int] | None = None

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Time the call whose result the next `reset` or `step` reports, and show it in flight."""
        probe = self._probe
        probe.started = 0
        probe.call(schema.STEP, _nothing, (), {}, None)
        try:
            yield
        except BaseException as error:
            probe.record_failure(error, schema.STEP, probe.started)
            raise
        if probe.started and probe.source is not None:
            self._span = probe.started, now()
            with session.suppress_errors():
                probe.source.cancel()

    def reset(self, observation: object = UNKNOWN) -> None:
        """Begin an episode."""
        self._record(schema.RESET, lambda *span: self._probe.record_reset(observation, *span))

    def step(
        self,
        observation: object = UNKNOWN,
        reward: object = None,
        terminated: object = False,
        truncated: object = False,
    ) -> None:
        """Record a transition."""
        self._record(
            schema.STEP,
            lambda *span: self._probe.record_step(
                observation, reward, terminated, truncated, *span
            ),
        )

    def close(self) -> None:
        """End the stream, so that the silence after it is no stall."""
        if self._probe.source is not None:
            self._probe.source.close()

    def _record(self, kind: int, record: Callable[[int, int, int], object]) -> None:
        span, self._span = self._span, None

        def commit(result: None, start: int, end: int) -> None:
            if span is None:
                record(start, start, schema.NO_DURATION)
            else:
                record(*span, 0)

        self._probe.call(kind, _nothing, (), {}, commit)


def stream(name: str, *, on_anomaly: Reaction | None = None, copy_gpu: bool = False) -> Stream:
    """A stream to fill by hand, and a run if none is active."""
    check_options(name, on_anomaly)
    if on_anomaly == "truncate":
        raise UsageError("stream() has no env to truncate. Pass a callable, 'warn' or 'raise'.")
    session.ensure_run()
    return Stream(Options(name or "stream", copy_gpu, on_anomaly=on_anomaly))


def _nothing() -> None:
    return None
