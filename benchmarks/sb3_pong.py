"""What recording adds to Stable-Baselines3's PPO on Pong: `python benchmarks/sb3_pong.py`.

Three processes train with the same seed, and so do the same work: one recorded, one unrecorded,
and a second unrecorded one as the control. They take turns, one iteration (a rollout and its
update) at a time, in each order equally often. The monitor is suspended during the turns of the
other two, so that its CPU time slows only the run that it belongs to.

It needs stable-baselines3 and opencv-python-headless.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import signal
import sys
import tempfile
import time
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack

gym.register_envs(ale_py)
ARMS = ("unrecorded", "recorded", "control")
ENVS = 8
# RL Baselines3 Zoo's settings for Atari, without their decay.
SETTINGS = {
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "ent_coef": 0.01,
}
TIMEOUT_SECONDS = 60


class Turns(BaseCallback):
    """Waits for its turn before each rollout, and reports the last iteration's times."""

    def __init__(self, connection):
        super().__init__()
        self._connection = connection
        self._began = None

    def _on_rollout_start(self):
        self._report()
        self._connection.recv()
        self._began = time.perf_counter()

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self._rollout_seconds = time.perf_counter() - self._began

    def _on_training_end(self):
        self._report()
        self._connection.recv()  # Its exit would slow the last turns of the others.

    def _report(self):
        is_first = self._began is None
        times = None if is_first else (time.perf_counter() - self._began, self._rollout_seconds)
        self._connection.send(times)


def train(connection, iterations, n_steps, store):
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", n_envs=ENVS, seed=0), n_stack=4)
    callbacks = [Turns(connection)]
    if store:
        import stepscope
        from stepscope.integrations.sb3 import StepscopeCallback

        stepscope.start(store=store)
        env = stepscope.watch(env)
        callbacks.append(StepscopeCallback())
    model = PPO("CnnPolicy", env, seed=0, n_steps=n_steps, **SETTINGS)
    model.set_logger(Logger(None, []))
    model.learn(iterations * ENVS * n_steps, callback=callbacks)
    if store:
        stepscope.finish()


def find_monitor(store):
    from stepscope.store import layout

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (heartbeats := list(Path(store).glob(f"*/hosts/*/{layout.HEARTBEAT_FILE}"))):
        if time.monotonic() > deadline:
            raise SystemExit("The monitor did not start. Is STEPSCOPE_DISABLE set?")
        time.sleep(0.1)
    return psutil.Process(layout.read_json(heartbeats[0])["pid"])


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def take_turns(rounds, n_steps, store):
    """For each arm, an array with the seconds of each iteration and of its rollout."""
    context, connections, processes = multiprocessing.get_context("spawn"), {}, []
    for arm in ARMS:
        connections[arm], theirs = context.Pipe()
        arguments = theirs, 1 + rounds, n_steps, store if arm == "recorded" else None
        processes.append(context.Process(target=train, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()
    for connection in connections.values():
        connection.recv()
    monitor, times = find_monitor(store), {arm: [] for arm in ARMS}
    for order in itertools.islice(itertools.cycle(itertools.permutations(ARMS)), 1 + rounds):
        for arm in order:
            with contextlib.nullcontext() if arm == "recorded" else suspended(monitor):
                connections[arm].send("go")
                times[arm].append(connections[arm].recv())
        print(", ".join(f"{arm} {times[arm][-1][0]:.2f} s" for arm in ARMS), file=sys.stderr)
    for connection, process in zip(connections.values(), processes, strict=True):
        connection.send("end")
        process.join()
    psutil.wait_procs([monitor], TIMEOUT_SECONDS)
    return {arm: np.array(seconds[1:]) for arm, seconds in times.items()}  # One round warms up.


def slow_down(seconds, base):
    """Of the total time, with a 95% bootstrap interval over the rounds."""
    draws = np.random.default_rng(0).integers(len(base), size=(10_000, len(base)))
    low, high = np.percentile(seconds[draws].sum(1) / base[draws].sum(1) - 1, [2.5, 97.5])
    return f"{seconds.sum() / base.sum() - 1:+.1%} ({low:+.1%} to {high:+.1%})"


def check_recording(store, steps):
    import stepscope

    recorded = stepscope.open_run(store=store).sql("SELECT sum(transitions) FROM steps").iat[0, 0]
    if recorded != steps:
        raise SystemExit(f"Of {steps} steps, {recorded} were recorded.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=12, help="best a multiple of 6")
    parser.add_argument("--n-steps", type=int, default=128, help="of each env in a rollout")
    options = parser.parse_args()
    rounds, n_steps = options.rounds, options.n_steps
    if rounds < 2 or n_steps < 1:
        parser.error("It takes at least 2 rounds and 1 step.")
    # Unwinds as on Ctrl-C, so that the monitor is not left suspended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as store:
        times = take_turns(rounds, n_steps, store)
        check_recording(store, (1 + rounds) * ENVS * n_steps)
    print(f"Slow-down against unrecorded over {rounds} iterations each, with 95% intervals.")
    print(f"{'':16}{'unrecorded s':>13}{'recorded':>30}{'control':>30}")
    for column, part in enumerate(("whole iteration", "rollout alone")):
        base, recorded, control = (times[arm][:, column] for arm in ARMS)
        shares = f"{slow_down(recorded, base):>30}{slow_down(control, base):>30}"
        print(f"{part:16}{base.mean():13.2f}{shares}")


if __name__ == "__main__":
    main()
