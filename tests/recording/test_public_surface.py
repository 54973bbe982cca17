"""Outside programs are written against these names. Each is in docs/api.md."""

import json
import re

import pytest
from recording_support import record

import stepscope
from stepscope import settings
from stepscope.cli.main import build_parser
from support import ROOT, SceneEnv, cli

NAMES = """Anomaly AnomalyError StepscopeError StepscopeWarning finish import_runs log mark
    open_run phase start stream watch"""
RUN = """console episodes events findings frame gpus id manifest metrics name path phases problems
    processes resources sql status steps view"""
COLUMNS = {
    "steps": "stream episode step time duration gap reward terminated truncated frame_hash"
    " transitions",
    "episodes": "stream episode start end length reward terminated truncated spoilt spoilt_by",
    "renders": "stream episode step time duration gap frame_hash",
    "frames": "stream key episode step time frame_hash blank repeats brightness change",
    "phases": "name start end duration depth host pid",
    "metrics": "name time value host pid",
    "resources": "time host pid rss cpu cpu_wait threads descriptors",
    "headroom": "time host available total swap cpu",
    "gpus": "time host gpu uuid name utilization memory_used memory_total temperature power"
    " throttle",
    "gpu_processes": "time host gpu pid kind memory",
    "processes": "host pid parent name command start end outcome exit_code signal exception stack",
    "console": "time host channel text",
    "events": "time kind text duration host pid",
    "iterations": "iteration start end duration steps",
    "latencies": "wait count total median p90 p99 p99.9 longest",
}
FINDING = "kind severity summary advice occurrences evidence associations"
OCCURRENCE = "stream key host pid episode first_step last_step start end"


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


@pytest.mark.parametrize("has_steps", [True, False])
def test_names_and_columns(has_steps):
    stepscope.start()
    run = record(SceneEnv(), 5) if has_steps else stepscope.open_run()
    assert public(stepscope.__all__) == NAMES.split() and public(dir(run)) == RUN.split()
    for table, columns in COLUMNS.items():
        assert list(run.sql(f"FROM {table}")) == columns.split(), table
        if table in RUN.split():
            assert list(getattr(run, table)()) == columns.split(), table
    assert run.steps()["frame_hash"].dtype == "UInt64"


def test_the_fields_of_diagnose():
    record(SceneEnv(tamper=lambda frame, episode, step: frame * (episode != 3 or step < 5)), 120)
    stepscope.finish()
    answer = json.loads(cli("diagnose", "--json").stdout)
    assert list(answer) == ["run", "findings", "problems"]
    assert list(answer["run"]) == ["id", "name", "status", "steps", "episodes", "iterations"]
    finding = next(one for one in answer["findings"] if one["kind"] == "blank_frames")
    assert list(finding) == FINDING.split()
    assert list(finding["occurrences"][0]) == OCCURRENCE.split()


def test_the_reference_leaves_nothing_out():
    commands = build_parser()._subparsers._group_actions[0].choices
    usage = " ".join(command.format_usage() for command in commands.values())
    variables = [one for one in vars(settings).values() if str(one).startswith("STEPSCOPE_")]
    words = " ".join([NAMES, RUN, FINDING, OCCURRENCE, *COLUMNS, *COLUMNS.values()]).split()
    reference = set(re.findall(r"[\w-]+(?:\.9)?", (ROOT / "docs" / "api.md").read_text()))
    assert {*words, *commands, *variables, *re.findall(r"--[a-z-]+", usage)} - reference == set()
