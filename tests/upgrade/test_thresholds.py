"""Users pass these names to `--set` and to `run.findings`, so none may be renamed."""

import re

import stepscope
from support import ROOT

RELEASED = """
blank_frames: brief_frames caption_frames transition_frames transition_share
corrupt_frames: rough_factor rough_margin pure_noise shear_factor shear_margin unpainted_share
    brief_frames brief_frames_when_dark new_look_factor new_look_levels
cpu_contention: note_percent warning_percent own_percent fewest_samples
duplicate_streams: fewest_changes share
endless_episode: factor fewest_earlier fewest_steps
frozen_frames: frames brief_frames factor factor_until_reset margin_until_reset
    margin_unfinished usual_share stuck_share often_still_share
gpu_memory: least_bytes full_share reserved_share
gpu_throttle: share power_cap_share
handle_leak: descriptors threads processes
known_error: repeats preceding_seconds
latency_spike: factor seconds long_seconds long_factor harmful_each harmful_seconds
    harmful_share harmful_gaps beats_in_the_env fewest_waits
memory_leak: least_bytes buffer_observations buffer_overhead urgent_seconds logged_points
    logged_share logged_horizon
memory_pressure: warning_share error_share plenty_bytes
memory_spike: least_bytes least_share longest harmful_share
non_finite: vital_names
shape_change: most_shapes changes_an_episode changes usual_share
slowdown: note_factor warning_factor harmful_seconds harmful_share shortest fewest_waits
stale_reset: rarely_repeats rarely_repeats_after_termination nearly_all
straggler: factor seconds fewest_steps
"""


def test_released_thresholds_are_accepted():
    kinds = re.findall(r"(\w+): (.*(?:\n .*)*)", RELEASED)
    thresholds = {f"{kind}.{name}": 1 for kind, names in kinds for name in names.split()}
    run = stepscope.open_run(ROOT / "tests" / "upgrade" / "format-1" / "recorded")
    assert "crash" in [finding.kind for finding in run.findings(thresholds)]
