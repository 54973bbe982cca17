"""`stepscope report`: writes a run as one HTML file."""

from __future__ import annotations

import argparse
from pathlib import Path

from stepscope import words
from stepscope.errors import StepscopeError
from stepscope.runinfo import catalog
from stepscope.store.mapped import write_atomically
from stepscope_app.data.run_data import RunData
from stepscope_app.views.report.document import report


def main(options: argparse.Namespace) -> int:
    data = RunData(catalog.find_run(options.run, options.store))
    output = Path(options.output)
    content = report(data, options.anonymize).encode(errors="replace")
    try:
        write_atomically(output, content)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is no file name"
        message = f"Cannot write {output}: {cause}. Name another file with -o."
        raise StepscopeError(message) from None
    print(f"Wrote {output} ({words.size(len(content))}).")
    return 0
