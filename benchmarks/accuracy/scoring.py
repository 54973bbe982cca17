"""Diagnoses a run, and fails where a detector does."""

from stepscope.runinfo import catalog
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.diagnosis import diagnose


def findings_of(store, run="latest"):
    result = diagnose(RunData(catalog.find_run(run, store)))
    assert not result.problems, result.problems
    return result.findings
