"""Replays a late, unseeded episode of each family of envs: `python benchmarks/replay_table.py`.

Under `watch` a random policy plays. Under `stepscope run`, Stable-Baselines3's PPO trains on two
envs in worker processes, with its usual wrappers. That needs the install of `make test-sb3`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import stepscope

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import STEPSCOPE, play
from support.replayed import FAMILIES, make_family

TRAIN = """
import sys
import gymnasium as gym, torch
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

def make(env_id=sys.argv[1]):
    env = gym.make(env_id)
    if "MiniGrid" in env_id:
        from minigrid.wrappers import ImgObsWrapper
        return ImgObsWrapper(env)
    return env

if __name__ == "__main__":
    torch.set_num_threads(1)
    is_atari = "ALE" in sys.argv[1]
    wrapper = AtariWrapper if is_atari else None
    env = make_vec_env(make, 2, seed=0, wrapper_class=wrapper, vec_env_cls=SubprocVecEnv)
    env = VecFrameStack(env, 4) if is_atari else env
    PPO("MlpPolicy", env, n_steps=256, n_epochs=1, seed=0).learn(2048)
    env.close()
"""


def watched(family, store):
    with stepscope.start(store=store):
        play(stepscope.watch(make_family(family)), 20, seed=None)


def launched(family, store):
    script = Path(store, "train.py")
    script.write_text(TRAIN)
    command = [*STEPSCOPE, "run", "--store", store, "--", sys.executable, script, FAMILIES[family]]
    subprocess.run(command, check=True, capture_output=True)


def verdict(record, family):
    with tempfile.TemporaryDirectory() as store:
        record(family, store)
        run = stepscope.open_run(store=store)
        last = run.episodes().query("terminated or truncated").sort_values("start").iloc[-1]
        replay = run.replay(last.episode, last.stream)
        print(family, replay.summary, file=sys.stderr)
        return f"{replay.verdict}: episode {last.episode}, {replay.steps} steps"


if __name__ == "__main__":
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    rows = [[family, verdict(watched, family), verdict(launched, family)] for family in FAMILIES]
    print("| Envs | Under `watch` | Under `stepscope run`, with SB3 |\n|---|---|---|")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
