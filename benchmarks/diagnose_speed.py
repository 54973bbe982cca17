"""`stepscope diagnose` on a long run, against a plain read of its steps into pandas.

Each is a process of its own, timed by the CPU that it uses, with its imports; the best of three,
but for the first time.
A run that was seen before is compared with a short one. `--steps 100000000` needs 1.5 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stepscope_app.data.run_data import RunData
from stepscope_app.findings.diagnosis import diagnose

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.synthetic import SyntheticRun

ROUNDS = 3
SHORT = LIVE_STEPS = 10_000
# pandas needs 180 bytes a step.
MAX_STEPS_TO_READ = 20_000_000
PLAIN_READ = (
    "import glob, sys, pandas;"
    "pandas.read_parquet(glob.glob(sys.argv[1] + '/**/calls-*.parquet', recursive=True))"
)


def cost(*arguments, **variables):
    """CPU seconds, peak bytes, and what the process printed."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output


def live_seconds(run):
    """Of one more diagnosis, after some more steps."""
    data = RunData(run.path)
    diagnose(data)
    for _ in range(ROUNDS):
        run.add(LIVE_STEPS)
        began = time.process_time()
        data.refresh()
        assert not diagnose(data).problems
        yield time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as store:
        os.environ["XDG_CACHE_HOME"] = os.path.join(store, ".cache")
        short = SyntheticRun(Path(store), "short").add(SHORT, slow_step=SHORT // 2).finish().path
        long = SyntheticRun(Path(store), "long").add(steps, slow_step=steps // 2).finish().path
        command = "-m", "stepscope", "diagnose", "--json"
        first = cost(*command, long)
        rounds = [[cost(*command, path) for path in (short, long)] for _ in range(ROUNDS)]
        brief, seen = map(min, zip(*rounds, strict=True))
        report = json.loads(first[2])
        assert not report["problems"], report["problems"]
        assert [finding["kind"] for finding in report["findings"]] == ["latency_spike"]
        assert seen[2] == first[2]
        rows = {f"{SHORT:,} steps": brief, "first time": first, "seen before": seen}
        if steps <= MAX_STEPS_TO_READ:
            rows["plain read"] = min(cost("-c", PLAIN_READ, long) for _ in range(ROUNDS))
        print(f"{report['run']['steps']:,} steps")
        for name, (seconds, peak, _) in rows.items():
            print(f"{name:14}{seconds:6.1f} s{peak / 1e6:7.0f} MB{seconds / brief[0]:6.1f} x")
        again = min(live_seconds(SyntheticRun(Path(store), "live").add(steps)))
        print(f"live, after {LIVE_STEPS:,} more steps: {again:.2f} s")


if __name__ == "__main__":
    main()
