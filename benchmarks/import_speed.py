"""How an import grows with its file: `python benchmarks/import_speed.py`.

Each file is imported in a process of its own, at one size and at ten times that. The time is the
CPU time of the import alone, and the memory that process's peak.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEASURE = """
import json, resource, sys, time
from stepscope_app.importing.importer import import_paths

began = time.process_time()
import_paths([sys.argv[1]], sys.argv[2])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
print(json.dumps([time.process_time() - began, peak]))
"""


def console_log(size):
    for number in range(1, size // 10 + 1):
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_700_000_000 + 10 * number))
        yield f"{stamp},120 INFO \x1b[32mcollected\x1b[0m rollout {number}\n"
        yield f"{stamp},125 GLFW error: 65537, desc: b'The GLFW library is not initialized'\n"
        yield "-" * 32 + "\n| time/              |         |\n"
        values = {"fps": 200, "iterations": number, "time_elapsed": 10 * number}
        for name, value in {**values, "total_timesteps": 2048 * number}.items():
            yield f"|    {name:15} | {value:<7} |\n"
        yield "-" * 32 + "\n\n"


def monitor(size):
    yield '#{"t_start": 1700000000.5}\nr,l,t\n'
    yield from (f"{number % 97}.5,200,{number / 4}\n" for number in range(size))


def progress(size):
    yield "Iteration,ItrTime,EnvExecTime," + ",".join(f"value{n}" for n in range(17)) + "\n"
    yield from (f"{number},10.5,8.25" + ",0.125" * 17 + "\n" for number in range(size))


def measure(folder, lines):
    path = Path(folder, "log.txt")
    with path.open("w") as file:
        file.writelines(lines)
    command = [sys.executable, "-c", MEASURE, path, Path(folder, "store")]
    return path.stat().st_size / 1e6, *json.loads(subprocess.check_output(command))


def main():
    print(f"{'':14}{'MB':>16}{'seconds':>16}{'ratio':>7}{'peak MB':>16}{'ratio':>7}")
    for make, size in ((console_log, 200_000), (monitor, 100_000), (progress, 20_000)):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measure(folder, make(factor * size)) for factor in (1, 10))
        pairs = [f"{one:8.1f}{other:8.1f}" for one, other in zip(small, large, strict=True)]
        ratios = [f"{other / one:7.2f}" for one, other in zip(small, large, strict=True)]
        print(f"{make.__name__:14}{pairs[0]}{pairs[1]}{ratios[1]}{pairs[2]}{ratios[2]}", flush=True)


if __name__ == "__main__":
    main()
