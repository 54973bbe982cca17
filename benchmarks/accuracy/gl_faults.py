"""Real faults of MuJoCo's offscreen renderer. None of them raises."""

import contextlib
import threading

import mujoco
from benchmarks.accuracy import envs
from benchmarks.accuracy.scoring import findings_of

import stepscope

STEPS, ONSET = 60, 30
OTHER_ENV = "InvertedDoublePendulum-v5"


def _render_another_env():
    other = stepscope.watch(envs.mujoco(OTHER_ENV), "other")
    other.reset(seed=0)
    other.render()
    return other


def another_env_closed(env, cleanup):
    _render_another_env().close()
    return env.render


def another_env_open(env, cleanup):
    cleanup.callback(_render_another_env().close)
    return env.render


def another_thread(env, cleanup):
    def render():
        thread = threading.Thread(target=env.render)
        thread.start()
        thread.join()

    return render


def replaced_data(env, cleanup):
    old, new = env.unwrapped.data, mujoco.MjData(env.unwrapped.model)
    new.qpos[:], new.qvel[:] = old.qpos, old.qvel
    env.unwrapped.data = new
    return env.render


FAULTS = {
    another_env_closed: "blank_frames",
    another_thread: "blank_frames",
    another_env_open: "corrupt_frames",
    replaced_data: "frozen_frames",
}


def record(name, fault, store):
    """One episode, in which the env goes on stepping whether or not it has fallen over."""
    with stepscope.start(name, store), contextlib.ExitStack() as cleanup:
        env = stepscope.watch(_Endless(envs.mujoco(name).unwrapped), "train")
        cleanup.callback(env.close)
        env.action_space.seed(0)
        env.reset(seed=0)
        render = env.render
        for step in range(1, STEPS + 1):
            if step == ONSET:
                render = fault(env, cleanup)
            env.step(env.action_space.sample())
            render()


class _Endless:
    def __init__(self, env):
        self.unwrapped, self.action_space = env, env.action_space
        self.reset, self.render, self.close = env.reset, env.render, env.close

    def step(self, action):
        observation, reward, _, _, info = self.unwrapped.step(action)
        return observation, reward, False, False, info


def measure(name, store):
    rows = []
    for fault, kind in FAULTS.items():
        record(name, fault, store)
        findings = findings_of(store)
        own = [finding for finding in findings if finding.kind == kind]
        rows.append(
            {
                "env": name,
                "method": "stepscope",
                "fault": f"GL: {fault.__name__}",
                "found": bool(own),
                "warned": any(finding.severity != "info" for finding in own),
                "exact": any(finding.occurrences[0].first_step == ONSET for finding in own),
                "detail": str(findings),
            }
        )
    return rows
