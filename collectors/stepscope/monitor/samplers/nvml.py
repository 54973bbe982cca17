"""The one gateway to NVML. Each figure is asked for by itself, and one that fails is unknown."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stepscope.errors import describe

Value = TypeVar("Value")

_GPU_IS_LOST = 15
_NO_INSTANCE = 0xFFFFFFFF  # the id of a MIG instance, where there is none
_REASONS = {
    12: "no NVIDIA driver is installed (its NVML library was not found)",
    9: "the NVIDIA driver is installed but not loaded",
    4: "this user may not query the NVIDIA driver",
    18: "the NVIDIA driver and its NVML library differ in version; a reboot usually cures that",
}


class NoGpuError(Exception):
    """There are no GPU figures, and the message says why."""


class GpuFigures(NamedTuple):
    """One sample of a GPU. A figure that the GPU does not give is NaN."""

    memory_used: float  # bytes
    memory_total: float
    throttle: float  # NVML's bits for the reasons
    utilization: float  # percent
    temperature: float  # degrees Celsius
    power: float  # watts


# The ids of a MIG device's GPU instance and compute instance.
Instance = tuple[int, int]


class GpuProcess(NamedTuple):
    pid: int
    is_graphics: bool  # It is on the graphics list, and not the compute list.
    memory: float  # bytes, of the whole process
    instance: Instance | None


class Xid(NamedTuple):
    gpu: int
    number: int
    instance: Instance | None  # None if it concerns the whole GPU


class Nvml:
    def __init__(self) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except ImportError:
            raise NoGpuError("the nvidia-ml-py package is not installed") from None
        except Exception as error:
            reason = _REASONS.get(getattr(error, "value", -1), f"NVML failed ({describe(error)})")
            raise NoGpuError(reason) from None
        self._nvml: Any = pynvml
        self.lost: set[int] = set()
        handles = (self._call(gpu, pynvml.nvmlDeviceGetHandleByIndex, gpu) for gpu in range(count))
        self.handles = {gpu: handle for gpu, handle in enumerate(handles) if handle is not None}
        if not self.handles:
            raise NoGpuError("the NVIDIA driver shows no GPU")
        self._events: Any = None

    def identity(self, gpu: int) -> tuple[str, str]:
        """Returns the UUID and the name. NVML, CUDA and EGL each number GPUs their own way."""
        answers = self._call_device(gpu, "GetUUID"), self._call_device(gpu, "GetName")
        uuid, name = (text.decode() if isinstance(text, bytes) else text or "" for text in answers)
        return uuid, name

    def figures(self, gpu: int) -> GpuFigures:
        memory = self._call_device(gpu, "GetMemoryInfo")
        throttle = self._call_device(gpu, "GetCurrentClocksEventReasons")
        if throttle is None:
            throttle = self._call_device(gpu, "GetCurrentClocksThrottleReasons")
        temperature = self._call_device(gpu, "GetTemperatureV", 0)
        if temperature is None:
            temperature = self._call_device(gpu, "GetTemperature", 0)
        return GpuFigures(
            _number(getattr(memory, "used", None)),
            _number(getattr(memory, "total", None)),
            _number(throttle),
            _number(getattr(self._call_device(gpu, "GetUtilizationRates"), "gpu", None)),
            _number(temperature),
            _number(self._call_device(gpu, "GetPowerUsage")) / 1000,
        )

    def processes(self, gpu: int) -> list[GpuProcess]:
        return [
            GpuProcess(
                process.pid, kind == "Graphics", _number(process.usedGpuMemory), _instance(process)
            )
            for kind in ("Compute", "Graphics")
            for process in self._call_device(gpu, f"Get{kind}RunningProcesses") or ()
        ]

    def listen_for_xids(self) -> None:
        self._events = self._call(None, self._nvml.nvmlEventSetCreate)
        for gpu in self.handles if self._events is not None else ():
            self._call_device(
                gpu, "RegisterEvents", self._nvml.nvmlEventTypeXidCriticalError, self._events
            )

    def next_xid(self) -> Xid | None:
        """Returns an Xid error that has not been reported yet."""
        if self._events is None:
            return None
        event = self._call(None, self._nvml.nvmlEventSetWait, self._events, 1)
        if event is None:
            return None
        gpu = self._call(None, self._nvml.nvmlDeviceGetIndex, event.device) or 0
        return Xid(gpu, event.eventData, _instance(event))

    def _call_device(self, gpu: int, call: str, *arguments: object) -> Any:
        function = getattr(self._nvml, f"nvmlDevice{call}", None)
        return function and self._call(gpu, function, self.handles[gpu], *arguments)

    def _call(
        self, gpu: int | None, function: Callable[..., Value], *arguments: object
    ) -> Value | None:
        try:
            return function(*arguments)
        except Exception as error:  # Not all of the binding's errors are NVMLErrors.
            if gpu is not None and getattr(error, "value", None) == _GPU_IS_LOST:
                self.lost.add(gpu)
            return None


def _instance(answer: object) -> Instance | None:
    """Returns the MIG instance that NVML gives for a process or an event, if any."""
    gpu_instance = getattr(answer, "gpuInstanceId", _NO_INSTANCE)
    compute_instance = getattr(answer, "computeInstanceId", _NO_INSTANCE)
    if _NO_INSTANCE in (gpu_instance, compute_instance):
        return None
    return gpu_instance, compute_instance


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)
