"""One detector a file, named for the `kind` that it finds.

Each has `detect(data, limits)`, which yields findings, and `Limits`, its thresholds.
"""

import importlib
from types import ModuleType

# Among findings of one severity, the earlier kinds are shown first.
KINDS = (
    "crash",
    "killed",
    "exception",
    "stall",
    "gpu_error",
    "blank_frames",
    "frozen_frames",
    "corrupt_frames",
    "non_finite",
    "shape_change",
    "stale_reset",
    "duplicate_streams",
    "known_error",
    "memory_leak",
    "memory_pressure",
    "handle_leak",
    "gpu_memory",
    "endless_episode",
    "slowdown",
    "straggler",
    "latency_spike",
    "memory_spike",
    "gpu_throttle",
    "cpu_contention",
    "aliased_observation",
)

DETECTORS: dict[str, ModuleType] = {
    kind: importlib.import_module(f"{__name__}.{kind}") for kind in KINDS
}
