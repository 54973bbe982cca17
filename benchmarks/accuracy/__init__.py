"""How often the detectors are right. Run it as `python -m benchmarks.accuracy`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
