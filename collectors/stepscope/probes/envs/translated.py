"""Probes for libraries whose calls are nothing like Gymnasium's. The caller takes them apart."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stepscope.errors import warn_once
from stepscope.probes.envs import env_kinds
from stepscope.probes.envs.probe import Probe, Record
from stepscope.probes.envs.single import SingleProbe
from stepscope.probes.envs.vector import VectorProbe
from stepscope.probes.observations import arrays
from stepscope.probes.observations.source import Options
from stepscope.store import schema

# An env whose batch keeps changing its size must not open files without end.
MAX_BATCH_SIZES = 16


class Step(NamedTuple):
    """A transition of one env, or with a leading axis, of each env of a batch."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    final_observation: Any = env_kinds.UNKNOWN  # under same-step autoreset
    stepped: Any = None  # a mask, if only some envs of a batch were


class _Translated(Probe):
    def configure(self, options: Options) -> None:
        if options.on_anomaly == "truncate":
            warn_once("truncate", "An env of TorchRL or gymnax cannot be truncated, so it warns.")
            options = dataclasses.replace(options, on_anomaly="warn")
        super().configure(options)


class One(_Translated, SingleProbe):
    def __init__(self, options: Options, mode: str) -> None:
        super().__init__(None, options)
        self._mode = mode

    def put_reset(self, observation: Any, mask: Any, start: int, end: int) -> None:
        if mask is None or arrays.to_number(mask) != 0:
            self.write_reset(observation, start, end, 0 if end > start else schema.NO_DURATION)
        else:
            self.track.source.cancel()

    def put_step(self, step: Step, start: int, end: int) -> None:
        if arrays.to_number(step.stepped) == 0:
            return self.track.source.cancel()
        copy_gpu = self.options.copy_gpu
        is_replaced = self._mode == env_kinds.SAME_STEP and any(
            arrays.to_number(flag, copy_gpu) for flag in (step.terminated, step.truncated)
        )
        observation = step.final_observation if is_replaced else step.observation
        self.write_step(observation, step.reward, step.terminated, step.truncated, start, end)
        return self.put_reset(step.observation, None, end, end) if is_replaced else None


class Batch(_Translated, VectorProbe):
    def __init__(self, options: Options, mode: str, size: int, workers: Sequence[Any] = ()) -> None:
        super().__init__(SimpleNamespace(autoreset_mode=mode, processes=workers), options, size)

    def call(
        self,
        kind: int,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        record: Record | None,
        start: int = 0,
    ) -> Any:
        self._write_arrived()
        return super().call(kind, method, args, kwargs, record, start)

    def put_reset(self, observation: Any, mask: Any, start: int, end: int) -> None:
        self._reset_mask = mask
        self.record_reset((observation, {}), start, end)

    def put_step(self, step: Step, start: int, end: int) -> None:
        if step.stepped is None:
            has_final = step.final_observation is not env_kinds.UNKNOWN
            info = {"final_obs": step.final_observation} if has_final else {}
            return self.record_step((*step[:4], info), start, end)
        write = functools.partial(self._write_partial_step, start, end)
        if not self._queue.put(write, *step[:4], step.stepped):
            write(
                *(arrays.to_host(one, self.options.copy_gpu) for one in (*step[:4], step.stepped))
            )
        return None

    def _write_partial_step(self, start: int, end: int, batch: Any, *values: Any) -> None:
        rewards, terminated, truncated, stepped = (arrays.to_array(one) for one in values)
        absent = None if stepped is None else ~stepped.astype(bool).reshape(-1)
        if absent is not None and absent.all():
            return self._rows.source.cancel()
        if absent is not None and rewards is not None:
            rewards = np.where(absent, 0, rewards.reshape(-1))
        return self._transitions.step(
            start, end, None, batch, rewards, terminated, truncated, None, absent
        )
