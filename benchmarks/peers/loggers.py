"""Each logger's cheapest ordinary per-step call, and its own reader.

`open_*` is a context manager that gives the function which records one row. `count_*` gives the
rows in a folder. Each imports its library itself, since that is part of the start-up time.
"""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

COLUMNS = ("duration", "reward", "episode", "hash")


class Replay:
    """An env that gives back the result that it was handed."""

    def __init__(self, observation):
        self._first = observation, {}
        self.result = None

    def reset(self):
        return self._first

    def step(self, action):
        return self.result


def stepping(replay, watch=lambda env: env):
    env = watch(replay)
    env.reset()

    def record(step, duration, reward, episode, digest, result):
        # A watch takes the duration, the episode and the hash itself, and also resets and actions.
        replay.result = result
        if env.step(step & 1)[2]:
            env.reset()

    return record


@contextmanager
def open_stepscope(folder):
    os.environ["STEPSCOPE_DIR"] = str(folder)
    import numpy as np

    import stepscope

    yield stepping(Replay(np.zeros(4, np.float32)), stepscope.watch)
    stepscope.finish()


def count_stepscope(folder):
    import stepscope

    run = stepscope.open_run(store=folder)
    return run.sql("SELECT count(*) FROM steps WHERE step > 0").iat[0, 0]


@contextmanager
def open_tensorboard(folder):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder))

    def record(step, duration, reward, episode, digest, result):
        # One event, where four calls of `add_scalar` would make four. The values are float32.
        event = Event(wall_time=time.time(), step=step)
        add = event.summary.value.add
        add(tag="duration", simple_value=duration)
        add(tag="reward", simple_value=reward)
        add(tag="episode", simple_value=episode)
        add(tag="hash", simple_value=digest)
        writer.add_event(event)

    yield record
    writer.close()


def count_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    (path,) = folder.glob("events.*")
    return sum(event.HasField("summary") for event in LegacyEventFileLoader(str(path)).Load())


@contextmanager
def open_trackio(folder):
    os.environ["TRACKIO_DIR"] = str(folder)
    import trackio

    run = trackio.init(project="peers", name="run", auto_log_gpu=False, auto_log_cpu=False)

    def record(step, duration, reward, episode, digest, result):
        run.log({"duration": duration, "reward": reward, "episode": episode, "hash": digest})

    yield record
    trackio.finish()


def count_trackio(folder):
    os.environ["TRACKIO_DIR"] = str(folder)
    from trackio.sqlite_storage import SQLiteStorage

    return SQLiteStorage.get_log_count("peers", "run")


@contextmanager
def open_rerun(folder):
    import rerun

    rerun.init("peers")
    rerun.save(folder / "run.rrd")

    def record(step, duration, reward, episode, digest, result):
        # One call, where an entity for each column would take four. The values are float64.
        rerun.set_time("step", sequence=step)
        rerun.log("row", rerun.Scalars([duration, reward, float(episode), float(digest)]))

    yield record
    rerun.disconnect()


def count_rerun(folder):
    from rerun.chunk import RrdReader

    chunks = RrdReader(folder / "run.rrd").stream()
    return sum(chunk.num_rows for chunk in chunks if chunk.entity_path == "/row")


@contextmanager
def open_wandb(folder):
    import wandb

    settings = wandb.Settings(
        console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    run = wandb.init(project="peers", dir=folder, mode="offline", settings=settings)

    def record(step, duration, reward, episode, digest, result):
        run.log({"duration": duration, "reward": reward, "episode": episode, "hash": digest})

    yield record
    run.finish()


def count_wandb(folder):
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    records = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return sum(json.loads(record)["type"] == "history" for record in records)


@contextmanager
def open_csv(folder):
    with open(folder / "run.csv", "w", buffering=1) as file:
        file.write(",".join(COLUMNS) + "\n")

        def record(step, duration, reward, episode, digest, result):
            file.write(f"{duration},{reward},{episode},{digest}\n")

        yield record


def count_csv(folder):
    with open(folder / "run.csv", newline="") as file:
        return sum(1 for _ in csv.DictReader(file))


class Logger(NamedTuple):
    distribution: str | None
    open: Callable
    count: Callable


LOGGERS = {
    "stepscope": Logger("stepscope", open_stepscope, count_stepscope),
    "TensorBoard": Logger("tensorboard", open_tensorboard, count_tensorboard),
    "Trackio": Logger("trackio", open_trackio, count_trackio),
    "Rerun": Logger("rerun-sdk", open_rerun, count_rerun),
    "W&B offline": Logger("wandb", open_wandb, count_wandb),
    "CSV": Logger(None, open_csv, count_csv),
}
