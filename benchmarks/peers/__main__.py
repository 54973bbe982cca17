"""The same row recorded with stepscope and with other loggers: `python -m benchmarks.peers`.

The rows are those of a seeded CartPole run. Each logger has a process of its own, and they take
turns in blocks. Then they all record at a steady rate and are killed, several times over.
Everything runs in a network namespace with only loopback, and in a temporary folder.
"""

import argparse
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numpy as np
from benchmarks.peers.isolation import OUTER_NAMESPACE, require_isolation, run_isolated
from benchmarks.peers.loggers import LOGGERS, Replay, stepping
from benchmarks.peers.trainer import Trainer, time_calls
from xxhash import xxh3_64_intdigest

BLOCK_STEPS = 1000
KILLED_STEPS_PER_SECOND = 1000
SECONDS_TO_KILL = (2, 4)
PEERS = [name for name in LOGGERS if name not in ("stepscope", "CSV")]


def play_cartpole(steps):
    env, episode = gym.make("CartPole-v1"), 0
    env.reset(seed=0)
    for step, action in enumerate(np.random.default_rng(0).integers(2, size=steps)):
        began = time.perf_counter_ns()
        observation, reward, terminated, truncated, info = env.step(action)
        duration = (time.perf_counter_ns() - began) / 1e9
        result = observation, reward, terminated or truncated, False, info
        yield step, duration, reward, episode, xxh3_64_intdigest(observation), result
        if terminated or truncated:
            env.reset()
            episode += 1


@contextmanager
def start_trainers(rows, start_ups):
    """One after another, so that none slows another's start-up."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "rows").write_bytes(pickle.dumps(rows))
        trainers = []
        for name in LOGGERS:
            trainers.append(stack.enter_context(Trainer(name, folder / name, folder / "rows")))
            start_ups[name].append(trainers[-1].wait_for_start())
        yield trainers


def compare_costs(steps, start_ups):
    chance, times = random.Random(0), defaultdict(list)
    rows = list(play_cartpole(steps))
    floor = np.median(time_calls(stepping(Replay(None)), rows)) / 1e3
    with start_trainers(rows, start_ups) as trainers:
        began = time.monotonic()
        for _ in range(0, steps, BLOCK_STEPS):
            for trainer in chance.sample(trainers, len(trainers)):
                times[trainer.name].extend(trainer.time_block(BLOCK_STEPS))
        seconds = time.monotonic() - began
        for trainer in trainers:
            trainer.close()
        cpu = {trainer.name: trainer.wait_for_end() for trainer in trainers}
        print(f"\n{steps:,} steps each, in turns, over {seconds:.0f} s. Times in µs a step.")
        print(f"{'':12}{'median':>10}{'mean':>10}{'p99.9':>10}{'total CPU':>11}{'bytes':>9}")
        for trainer in trainers:
            if (stored := trainer.stored_steps()) != steps:
                raise SystemExit(f"{trainer.name} was closed, and has {stored} of {steps} rows.")
            calls = np.array(times[trainer.name]) / 1e3
            print(
                f"{trainer.name:12}{np.median(calls):10.2f}{calls.mean():10.2f}"
                f"{np.percentile(calls, 99.9):10.1f}{cpu[trainer.name] / steps * 1e6:11.1f}"
                f"{trainer.stored_bytes() / steps:9.1f}"
            )
    print("Total CPU is from the import to the exit, with all threads and helper processes.")
    print(f"Nothing is subtracted: the clock and an unwatched replay env take {floor:.2f} µs.")
    for label, summarise in (("median", np.median), ("mean", np.mean)):
        cost, fastest = min((summarise(times[name]), name) for name in PEERS)
        ratio = cost / summarise(times["stepscope"])
        print(f"By the {label}, the fastest logger is {fastest}, at {ratio:.1f} times stepscope.")
    print("The target is 10 times, and the aim 20.", flush=True)


def compare_kills(kills, start_ups):
    chance, lost, rates = random.Random(0), defaultdict(list), defaultdict(list)
    rows = list(play_cartpole(2 * SECONDS_TO_KILL[1] * KILLED_STEPS_PER_SECOND))
    for _ in range(kills):
        with start_trainers(rows, start_ups) as trainers:
            for trainer in trainers:
                trainer.keep_recording(KILLED_STEPS_PER_SECOND)
            time.sleep(seconds := chance.uniform(*SECONDS_TO_KILL))
            for trainer in trainers:
                trainer.kill()
            for trainer in trainers:
                trainer.wait_for_end()
                returned = trainer.returned_steps()
                # The kill may fall between a call's return and the count of it.
                lost[trainer.name].append(max(0, returned - trainer.stored_steps()))
                rates[trainer.name].append(returned / seconds)
    print(f"\nStart-up, and steps lost in {kills} SIGKILLs of the training process alone.")
    print(f"{'':12}{'start-up ms':>12}{'steps/s':>10}{'median lost':>13}{'most lost':>11}")
    for name in LOGGERS:
        print(
            f"{name:12}{np.median(start_ups[name]) * 1e3:12.1f}{np.median(rates[name]):10,.0f}"
            f"{np.median(lost[name]):13,.0f}{max(lost[name]):11,}"
        )


def print_versions():
    names = [logger.distribution for logger in LOGGERS.values() if logger.distribution]
    try:
        print(", ".join(f"{name} {metadata.version(name)}" for name in names), flush=True)
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error.name} is not installed. Run: make bench-peers") from None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=5)
    options = parser.parse_args()
    if options.steps < 2 or options.kills < 1:
        parser.error("It takes at least 2 steps and 1 kill.")
    if OUTER_NAMESPACE not in os.environ:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-m", __package__, *sys.argv[1:]]
            return run_isolated(command, Path(home))
    require_isolation()
    print_versions()
    command = [sys.executable, "-m", "rerun", "analytics", "disable"]
    subprocess.run(command, check=True, capture_output=True)
    start_ups = defaultdict(list)
    compare_costs(options.steps, start_ups)
    compare_kills(options.kills, start_ups)
    return 0


if __name__ == "__main__":
    sys.exit(main())
