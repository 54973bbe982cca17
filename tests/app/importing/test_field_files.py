"""Records of real runs, which are not part of this repository: set STEPSCOPE_TESTS_FIELD_FILES."""

import os
from pathlib import Path

import pytest

from support import ROOT, cli, faults, of_kind
from support.importing import counts, import_one

FOLDER = Path(os.environ.get("STEPSCOPE_TESTS_FIELD_FILES") or ROOT.parent / "shared/field-files")
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="no records of real runs are at hand")


@pytest.mark.parametrize(
    ("path", "expected", "is_healthy"),
    [
        ("halfcheetah", (None, 999_000, 999), True),
        ("chests", (None, 100_000, 12_953), True),
        ("sb3-ppo", (25, 51_200, None), True),
        ("sb3-ppo/progress.csv", (25, 51_200, None), True),
        ("sb3-ppo/events.*", (25, 51_200, None), True),
        ("rllab-airsim", (277, None, None), False),
        ("rllib-ppo", (79, 316_000, 536), True),
        ("rllib-ppo/result.json", (48, 192_000, 328), True),
        ("rllib-impala", (23, 6_491_500, 3578), True),
        ("console/renderer.log", (2, 16_000, None), False),
        ("console/sweep.log", (2, None, None), False),
    ],
)
def test_counts(path, expected, is_healthy):
    run = import_one(*FOLDER.glob(path))
    assert (counts(run), run.problems, faults(run) == []) == (expected, [], is_healthy)


@pytest.mark.slow
def test_figures():
    for name, total in (("halfcheetah", 1_537_344.432), ("chests", -80_379)):
        assert import_one(FOLDER / name).episodes().reward.sum() == pytest.approx(total, abs=1e-3)
    said = cli("diagnose", import_one(FOLDER / "rllab-airsim").id).stdout
    for words in ("21.5 s, and the slowest 45.9 s", "80% in the env", "16 missing values"):
        assert words in said
    (growth,) = of_kind(import_one(FOLDER / "rllib-ppo"), "memory_leak")
    assert "from 7.7% to 9.0%" in growth.summary
    (error,) = faults(import_one(FOLDER / "console/renderer.log"))
    assert error.evidence["count"] == 3 and "2024-03-05 11:20:01.100 " in error.summary
    (raised,) = faults(import_one(FOLDER / "console/sweep.log"))
    for words in (
        "worker raised FloatingPointError",
        "learner.py line 88, after iteration 49",
        "90% in",
    ):
        assert words in raised.summary
