"""One detector a file, named for the `kind` that it finds.

Each has `detect(data, limits)`, which yields findings, and `Limits`, its thresholds.
"""

import importlib
from types import ModuleType

# Among findings of one severity, the earlier kinds are shown first.
KINDS = (
    "failures.crash",
    "failures.killed",
    "failures.exception",
    "timing.stall",
    "resources.gpu_error",
    "observations.blank_frames",
    "observations.frozen_frames",
    "observations.corrupt_frames",
    "observations.non_finite",
    "observations.shape_change",
    "observations.stale_reset",
    "observations.duplicate_streams",
    "failures.known_error",
    "resources.memory_leak",
    "resources.memory_pressure",
    "resources.handle_leak",
    "resources.gpu_memory",
    "observations.endless_episode",
    "timing.slowdown",
    "timing.straggler",
    "timing.latency_spike",
    "resources.memory_spike",
    "resources.gpu_throttle",
    "resources.cpu_contention",
    "observations.aliased_observation",
)

DETECTORS: dict[str, ModuleType] = {
    kind.partition(".")[2]: importlib.import_module(f"{__name__}.{kind}") for kind in KINDS
}
