"""`stepscope replay`: plays an episode again, prints the verdict, and may write a video."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from stepscope import words
from stepscope.runinfo import catalog
from stepscope_app.data.run_data import RunData
from stepscope_app.replaying.result import UNAVAILABLE
from stepscope_app.replaying.verdict import replay
from stepscope_app.views import film


def main(options: argparse.Namespace) -> int:
    output = options.output and Path(options.output)
    if output:
        film.check_video_path(output)
    data = RunData(catalog.find_run(options.run, options.store))
    result = replay(data, options.episode, options.stream, options.env, options.timeout)
    print(
        json.dumps(result.to_dict(), indent=2) if options.json else words.printable(result.summary)
    )
    if output and result.verdict != UNAVAILABLE:
        film.write_video(result, output)
        print(f"Wrote {output}", file=sys.stderr)
    elif result._recorded_frames and not options.json:
        print("Add `-o replay.mp4` to see both frames.")
    return 0
