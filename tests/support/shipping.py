"""Drives a program whose run is shipped, and reads what has arrived in the store."""

import re
import select

import psutil

from stepscope.errors import StepscopeError
from stepscope.runinfo import catalog
from stepscope.store import layout
from stepscope_app.data.run_data import RunData
from support import ROOT, wait_for

# Plays as many episodes as each line of its input says, and answers when they are done.
PLAYS_ON_REQUEST = """
    import sys
    import stepscope
    from support import SceneEnv, play

    env = stepscope.watch(SceneEnv(), "train")
    for line in sys.stdin:
        play(env, int(line), seed=env.episode + 1)
        with stepscope.phase("answering"):
            pass
        print("done", flush=True)
"""


def request_episodes(process, episodes):
    process.stdin.write(f"{episodes}\n")
    process.stdin.flush()
    assert process.stdout.readline() == "done\n"


def next_warning(process):
    """Returns the next line of stderr. A program hears of trouble only when it calls us."""

    def has_warned():
        request_episodes(process, 0)
        return select.select([process.stderr], [], [], 0)[0]

    wait_for(has_warned)
    return process.stderr.readline()


def seen_in(store):
    """Returns the status and the step count that a reader gets."""
    try:
        data = RunData(catalog.find_run("latest", store))
    except StepscopeError:
        return None
    return data.record.status if data.record.is_complete else "arriving", data.step_count()


def monitors(local):
    heartbeats = [layout.read_json(path) for path in local.glob("*/*/hosts/*/heartbeat.json")]
    return [psutil.Process(heartbeat["pid"]) for heartbeat in heartbeats if not heartbeat["ended"]]


def recipe(word):
    """Returns the shell example of docs/clusters.md that holds this word."""
    page = (ROOT / "docs" / "clusters.md").read_text()
    (found,) = [code for code in re.findall(r"```sh\n(.*?)```", page, re.S) if word in code]
    return found
