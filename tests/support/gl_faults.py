"""Real faults of MuJoCo's offscreen renderer. None of them raises."""

import contextlib
import threading

import stepscope
from support import real_envs

STEPS, ONSET = 60, 30
OTHER_ENV = "InvertedDoublePendulum-v5"


def _render_another_env():
    other = stepscope.watch(real_envs.mujoco(OTHER_ENV), "other")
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
    import mujoco  # It reads MUJOCO_GL, which `real_envs` must have set by then.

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
    """Records one episode, in which the env goes on stepping whether or not it has fallen over."""
    with stepscope.start(name, store), contextlib.ExitStack() as cleanup:
        env = stepscope.watch(_Endless(real_envs.mujoco(name).unwrapped), "train")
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
