"""The time to start recording, and the trainer's added memory: `python benchmarks/footprint.py`.

Each figure comes from fresh processes with default settings and cached bytecode, which take turns.
The next one starts when the last one's monitor has ended. Linux only.

Time: a program imports gymnasium, makes CartPole, and then imports stepscope and watches it. So
numpy and the standard modules that both need are counted for gymnasium. The last row shows the
other order, where stepscope is the first import and pays for them. The monitor's own start-up is
in another process, and nothing waits for it.

Memory: the peak resident size of a watched program, mapped segments included, less that of the
same program unwatched. The longest run needs up to 5 GB of temporary disk.
"""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from statistics import median

PR_SET_CHILD_SUBREAPER = 36

AFTER_GYMNASIUM = """
import sys
from time import perf_counter as clock

began = clock()
import numpy
with_numpy = clock()
import gymnasium
with_gymnasium = clock()
env = gymnasium.make("CartPole-v1")
made = clock()
if sys.argv[1] == "watched":
    import stepscope
    env = stepscope.watch(env)
watched = clock()
env.reset(seed=0)
env.step(0)
stepped = clock()
print([with_gymnasium - began, with_gymnasium - with_numpy, watched - made, stepped - made])
"""

FIRST_IMPORT = """
from time import perf_counter as clock

class Env:
    def reset(self): ...
    def step(self, action): ...

began = clock()
import stepscope
env = stepscope.watch(Env())
print(clock() - began)
"""

PEAK_MEMORY = """
import itertools, sys
import gymnasium, numpy

class Trivial:
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        observations = numpy.random.default_rng(0).random((200, 4), numpy.float32)
        self.episode = [(one, 1.0, n == 199, False, {}) for n, one in enumerate(observations)]

    def reset(self, seed=None):
        self.results = iter(self.episode)
        return self.episode[-1][0], {}

    def step(self, action):
        return next(self.results)

is_watched, env_id, steps = sys.argv[1] == "watched", sys.argv[2], int(sys.argv[3])
if env_id.startswith("ALE/"):
    import ale_py
env = Trivial() if env_id == "trivial" else gymnasium.make(env_id)
actions = numpy.random.default_rng(0).integers(env.action_space.n, size=10_007).tolist()
if is_watched:
    import stepscope
    env = stepscope.watch(env)
env.reset(seed=0)
for action in itertools.islice(itertools.cycle(actions), steps):
    _, _, terminated, truncated, _ = env.step(action)
    if terminated or truncated:
        env.reset()
if is_watched:
    stepscope.finish()
# Not `ru_maxrss`, which starts at the size of the parent process.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
"""


def run(program, *arguments):
    """What it printed. A recorder that warns may have stopped, so a warning is a failure."""
    with tempfile.TemporaryDirectory() as store:
        process = subprocess.run(
            [sys.executable, "-c", program, *map(str, arguments)],
            env={**os.environ, "STEPSCOPE_DIR": store},
            capture_output=True,
            text=True,
        )
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        if process.returncode or "StepscopeWarning" in process.stderr:
            raise SystemExit(process.stderr)
    return json.loads(process.stdout)


def print_times(rounds):
    def one_round():
        bare_calls = run(AFTER_GYMNASIUM, "plain")[-1]
        return *run(AFTER_GYMNASIUM, "watched"), bare_calls, run(FIRST_IMPORT)

    one_round()  # Compiles the bytecode, and fills the page cache.
    medians = map(median, zip(*(one_round() for _ in range(rounds)), strict=True))
    gymnasium, without_numpy, watching, stepping, bare_calls, first = medians
    print(
        f"Medians of {rounds} processes. The target for import and watch is 1x, and the aim 0.5x."
    )
    for name, seconds in {
        "import gymnasium": gymnasium,
        "  without its import of numpy": without_numpy,
        "then import stepscope and watch": watching,
        "  with what it adds to the first reset and step": stepping - bare_calls,
        "import stepscope and watch first, with numpy": first,
    }.items():
        print(f"{name:50}{seconds * 1e3:7.1f} ms{seconds / gymnasium:7.2f}x", flush=True)


def print_memory(steps_by_env):
    print("\nPeak resident MB. The target is 20 added, and the aim 10.")
    print(f"{'':36}{'unwatched':>10}{'watched':>10}{'added':>10}")
    for env_id, steps in steps_by_env.items():
        plain, watched = (
            run(PEAK_MEMORY, how, env_id, steps) / 1e6 for how in ("plain", "watched")
        )
        name = f"{env_id}, {steps:,} steps"
        print(f"{name:36}{plain:10.1f}{watched:10.1f}{watched - plain:10.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=11, help="processes for each time")
    parser.add_argument("--steps", type=int, default=100_000_000, help="of the longest run")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("It takes at least 1 round and 1 step.")
    # Each detached monitor becomes a child of this process, which can then wait for it.
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise SystemExit("This benchmark needs Linux.")
    for name in list(os.environ):
        if name.startswith("STEPSCOPE_") or name == "PYTHONDONTWRITEBYTECODE":
            del os.environ[name]
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ["PYTHONPYCACHEPREFIX"] = bytecode
        print_times(options.rounds)
        run(PEAK_MEMORY, "watched", "ALE/Pong-v5", 1)  # Compiling would raise the peak.
        longest = {"CartPole-v1": 500_000, "ALE/Pong-v5": 20_000, "trivial": options.steps}
        print_memory({env_id: min(steps, options.steps) for env_id, steps in longest.items()})


if __name__ == "__main__":
    main()
