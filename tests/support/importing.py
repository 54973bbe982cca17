import json
import warnings

import stepscope
from stepscope_app.commands.diagnose import as_json
from stepscope_app.data.run_data import RunData
from stepscope_app.findings.diagnosis import diagnose

START = 1_700_000_000.5


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding, "replace"))
    return path


def import_one(*paths, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stepscope.StepscopeWarning)
        (run,) = stepscope.import_runs(*paths, **options)
    return run


def counts(run):
    data = RunData(run.path)
    facts = as_json(data, diagnose(data))["run"]
    return facts["iterations"], facts["steps"], facts["episodes"]


def monitor(seconds, lengths=None, start=START):
    """As Stable-Baselines3 writes it."""
    lines, elapsed = ["#" + json.dumps({"t_start": start, "env_id": None}), "r,l,t"], 0
    for episode, (took, length) in enumerate(zip(seconds, lengths or [200] * 10**4, strict=False)):
        elapsed += took
        lines.append(f"{episode - 2.25},{length},{elapsed:.6f}")
    return "\n".join(lines) + "\n"


def table(rows, delimiter=","):
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def sb3_rows(seconds):
    rows, elapsed = [], 0
    for number, took in enumerate(seconds, 1):
        elapsed += took
        rows.append({"time/iterations": number, "time/fps": int(2048 * number / elapsed)})
        rows[-1] |= {"time/total_timesteps": 2048 * number, "time/time_elapsed": int(elapsed)}
        rows[-1] |= {"rollout/ep_rew_mean": number / 8} | (
            {"train/loss": 0.5} if number > 1 else {}
        )
    return rows


def rllib_rows(count, memory=lambda number: 10.0, start=START):
    return [
        {
            "training_iteration": number,
            "timesteps_total": 4000 * number,
            "episodes_total": 7 * number,
            "timestamp": int(start + 10.25 * number),
            "time_this_iter_s": 10.25,
            "timers/sample_time_ms": 2050.0,
            "timers/learn_time_ms": 8200.0,
            "perf/ram_util_percent": memory(number),
        }
        for number in range(1, count + 1)
    ]


def event_file(folder, scalars):
    """By TensorBoard's own writer. `scalars` are times, steps, names and values."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = write(folder / "events.out.tfevents.1.node", "")
    with open(path, "wb") as file:
        writer = RecordWriter(file)
        writer.write(
            event_pb2.Event(wall_time=START, file_version="brain.Event:2").SerializeToString()
        )
        for seconds, step, name, value in scalars:
            summary = summary_pb2.Summary(value=[{"tag": name, "simple_value": value}])
            event = event_pb2.Event(wall_time=START + seconds, step=step, summary=summary)
            writer.write(event.SerializeToString())
    return path
