"""Runs programs in the stacks' environments, and writes the table of docs/frameworks.md."""

import re
import subprocess

import pytest
from stack_scripts import QUIET, STACKS, python_of

from support import ROOT

PAGE = ROOT / "docs" / "frameworks.md"
HEAD = """\
| Stack | Run on | Script | Steps | Episodes | Mean return | Warnings | Injected fault, found at |
|---|---|---|---|---|---|---|---|
"""

_cells = {}


@pytest.fixture
def run_in(programs, isolated, ray_folder):
    """Runs a script with no network, and gives its exit code and all that it printed."""

    def run(environment, script, *arguments, launcher=True):
        python = python_of(environment)
        prefix = [python, "-m", "stepscope", "run", "--"] if launcher else []
        command = [*isolated, *prefix, python, script, *arguments]
        variables = {**QUIET, "PYTHONPATH": str(ROOT / "collectors"), "RAY_TMPDIR": str(ray_folder)}
        process = programs.command(command, env=variables, stderr=subprocess.STDOUT)
        output, _ = process.communicate(timeout=280)
        return subprocess.CompletedProcess(command, process.returncode, output)

    return run


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _cells.update(report.user_properties)


def pytest_sessionfinish(exitstatus):
    keys = [(f"{stack.title}: healthy", f"{stack.title}: fault") for stack in STACKS]
    if exitstatus == 0 and all(key in _cells for pair in keys for key in pair):
        rows = sorted((_cells[healthy] + _cells[fault] for healthy, fault in keys), key=str)
        table = HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)
        old = re.escape(HEAD) + r"(?:\|.*\n)*"
        PAGE.write_text(re.sub(old, lambda _: table, PAGE.read_text()))
