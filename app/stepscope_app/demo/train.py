"""The demo's training loop. The calls to `stepscope` are all that a real one needs."""

from __future__ import annotations

import os
import sys

# The learner is too small to gain from threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import ale_py
import gymnasium as gym

import stepscope
from stepscope_app.demo.faults import FaultyCamera
from stepscope_app.demo.learner import Learner

EPISODES = 64
STEPS_PER_EPISODE = 200
STEPS_PER_UPDATE = 20
FROZEN_EPISODES = {4, 9, 13, 18, 24, 31, 38}
# The step after which an update is slow, in each episode where one is.
SLOW_UPDATES = {42: 80, 44: 140, 45: 60, 48: 120, 51: 40, 52: 160, 55: 100, 58: 60, 59: 140, 61: 80}


def train(store: str) -> None:
    print(
        f"Training a small policy on Pong for {EPISODES} episodes, with two faults"
        " injected on purpose:\n"
        f"  - in {len(FROZEN_EPISODES)} episodes memory jumps, and every frame is the"
        " same warped picture;\n"
        f"  - in {len(SLOW_UPDATES)} later ones an update is slow, and the frames are"
        " black until reset."
    )
    config = {"env": "ALE/Pong-v5", "episodes": EPISODES, "injected_faults": ["frozen", "black"]}
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    with stepscope.start("demo", store, config, console=True):
        camera = FaultyCamera(
            gym.make("ALE/Pong-v5", max_episode_steps=STEPS_PER_EPISODE), FROZEN_EPISODES
        )
        env = stepscope.watch(camera, name="train")
        learner = Learner(seed=0)
        for episode in range(EPISODES):
            frame, _ = env.reset(seed=0 if episode == 0 else None)
            score = 0.0
            for step in range(1, STEPS_PER_EPISODE + 1):
                frame, reward, *_ = env.step(learner.act(frame))
                learner.observe(float(reward))
                score += float(reward)
                if step % STEPS_PER_UPDATE == 0:
                    with stepscope.phase("update"):
                        stepscope.log(loss=learner.update())
                        if SLOW_UPDATES.get(episode) == step:
                            learner.rebuild_buffer()
                            camera.lose_context()
            stepscope.log(score=score)
            if (episode + 1) % 8 == 0:
                print(f"episode {episode + 1:2} of {EPISODES}, score {score:+.0f}", flush=True)
        env.close()


if __name__ == "__main__":
    train(sys.argv[1])
