"""Sixteen workers run for ten minutes in each Python and way. All run at once, on busy cores."""

import os
from pathlib import Path

import pytest

import stepscope
from support import ROOT

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
PYTHONS = ("3.9", "3.11", "3.13", "3.14t")
WORKERS = Path(__file__).with_name("workers.py")


@pytest.mark.timeout(SECONDS + 900)
def test_the_results_are_those_of_an_unrecorded_run(programs, tmp_path):
    started = {}
    for version in PYTHONS:
        python = ROOT / f".venv-soak-{version}" / "bin" / "python"
        commands = {
            "unrecorded": [python, WORKERS, 0],
            "launcher": [python, "-m", "stepscope", "run", "--", python, WORKERS, SECONDS],
            "watch": [python, WORKERS, SECONDS, "watch"],
        }
        for way, command in commands.items():
            variables = {"STEPSCOPE_DIR": str(tmp_path / f"{version}-{way}")}
            started[version, way] = programs.command(command, variables)
    outputs = {key: process.communicate() for key, process in started.items()}
    for (version, way), (stdout, stderr) in outputs.items():
        expected, expected_errors = outputs[version, "unrecorded"]
        assert (started[version, way].returncode, stdout) == (0, expected), (version, way, stderr)
        assert stderr.partition("stepscope: workers finished")[0] == expected_errors
        if way != "unrecorded":
            run = stepscope.open_run(store=tmp_path / f"{version}-{way}")
            steps = run.episodes()["length"].sum()
            print(f"Python {version}, {way}: {steps:,} steps, {len(run.profile())} profiled lines")
            assert (run.status, run.problems) == ("finished", []) and steps
