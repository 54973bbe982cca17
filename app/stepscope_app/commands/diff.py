"""`stepscope diff`: prints what differs between two runs, as text or JSON."""

from __future__ import annotations

import argparse
import json

from stepscope.runinfo import catalog
from stepscope_app.comparing.diff import diff
from stepscope_app.data.run_data import RunData


def main(options: argparse.Namespace) -> int:
    paths = [catalog.find_run(run, options.store) for run in options.runs]
    result = diff(*map(RunData, paths))
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if options.json else result)
    return 0
