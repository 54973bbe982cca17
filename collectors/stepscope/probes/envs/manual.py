"""What `stepscope.stream` returns: it records a loop that has no env object."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from stepscope.probes.envs.env_kinds import UNKNOWN
from stepscope.probes.envs.single import SingleProbe
from stepscope.probes.observations.source import Options
from stepscope.probes.process import session
from stepscope.store import schema
from stepscope.system import now


class Stream:
    """A stream that is told of each reset and step. `timed` gives them their duration."""

    def __init__(self, options: Options) -> None:
        self._probe = SingleProbe(None, options)
        self._span: tuple[int, int] | None = None

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Time the call whose result the next `reset` or `step` reports, and show it in flight."""
        probe = self._probe
        probe.pending_start = 0
        probe.call(schema.STEP, _nothing, (), {}, None)
        try:
            yield
        except BaseException as error:
            probe.record_failure(error, schema.STEP, probe.pending_start)
            raise
        if probe.pending_start and probe.source is not None:
            self._span = probe.pending_start, now()
            with session.suppress_errors():
                probe.source.cancel()

    def reset(self, observation: object = UNKNOWN) -> None:
        """Begin an episode."""
        self._record(schema.RESET, self._probe.write_reset, observation)

    def step(
        self,
        observation: object = UNKNOWN,
        reward: object = None,
        terminated: object = False,
        truncated: object = False,
    ) -> None:
        """Record a transition."""
        transition = observation, reward, terminated, truncated
        self._record(schema.STEP, self._probe.write_step, *transition)

    def close(self) -> None:
        """End the stream, so that the silence after it is no stall."""
        if self._probe.source is not None:
            self._probe.source.close()

    def _record(self, kind: int, write: Callable[..., object], *values: object) -> None:
        span, self._span = self._span, None

        def commit(result: None, start: int, end: int) -> None:
            write(*values, *(span or (start, start)), 0 if span else schema.NO_DURATION)

        self._probe.call(kind, _nothing, (), {}, commit)


def _nothing() -> None:
    return None
