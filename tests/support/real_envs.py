"""Makes envs of Atari, MiniGrid, MuJoCo and Gymnasium, by family and name."""

import os

import gymnasium as gym

os.environ.setdefault("MUJOCO_GL", "osmesa")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def make(family, name):
    if family == "atari":
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        return gym.make(f"ALE/{name}-v5")
    if family in ("minigrid", "symbolic"):
        from minigrid import wrappers

        env = gym.make(f"MiniGrid-{name}-v0")
        return wrappers.ImgObsWrapper(
            wrappers.RGBImgPartialObsWrapper(env) if family == "minigrid" else env
        )
    if family == "mujoco":
        return gym.wrappers.AddRenderObservation(mujoco(name))
    if family == "classic":
        env = gym.wrappers.AddRenderObservation(gym.make(name, render_mode="rgb_array"))
        return gym.wrappers.TransformObservation(env, lambda frame: frame[::4, ::4], None)
    return gym.make(name)


def mujoco(name):
    """Makes a MuJoCo env without shadows and reflections, which are ten times slower to draw."""
    env = gym.make(name, render_mode="rgb_array", width=84, height=84)
    model = env.unwrapped.model
    model.light_castshadow[:] = model.mat_reflectance[:] = model.vis.quality.offsamples = 0
    return env
