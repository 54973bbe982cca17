"""Kills a recording program at seeded moments, and checks that no step or action is lost.

    python benchmarks/sigkill.py [--kills 1000]

tests/support/sigkill.py has the method.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.sigkill import kill_once


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000)
    totals: Counter = Counter(failures=0)
    for seed in range(parser.parse_args().kills):
        with tempfile.TemporaryDirectory() as folder:
            try:
                totals.update(kill_once(seed, Path(folder)))
            except AssertionError as error:
                totals["failures"] += 1
                print(f"seed {seed}: {error}", flush=True)
    print(", ".join(f"{name}: {count:,}" for name, count in totals.items()))
    return int(totals["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
