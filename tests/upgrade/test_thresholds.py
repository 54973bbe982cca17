"""The thresholds that the docs show are promised, so none of them may be renamed."""

import stepscope
from support import ROOT


def test_documented_thresholds_are_accepted():
    run = stepscope.open_run(ROOT / "tests" / "upgrade" / "format-1" / "recorded")
    thresholds = {"latency_spike.factor": 2, "blank_frames.brief_frames": 2}
    assert "crash" in [finding.kind for finding in run.findings(thresholds)]
