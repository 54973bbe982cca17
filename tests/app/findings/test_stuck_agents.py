"""An agent that repeats one useless action, against a picture that ignores every action."""

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import pytest

import stepscope
from support import SceneEnv, faults, of_kind, play

FORWARD = 2
ROOM = "MiniGrid-Empty-8x8-v0"


class FreezesAt(gym.ObservationWrapper):
    def __init__(self, env, frame_number):
        super().__init__(env)
        self.frames_left = frame_number

    def observation(self, observation):
        self.frames_left -= 1
        if self.frames_left >= 0:
            self.last = observation
        return self.last


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("is_vector", [False, True])
def test_an_agent_that_walks_into_a_wall_for_ever_is_a_note(is_vector):
    random = np.random.default_rng(0)
    env = stepscope.watch(gym.make_vec(ROOM, 1) if is_vector else gym.make(ROOM))
    env.reset(seed=0)
    for step in range(1500):
        action = FORWARD if step > 700 else random.integers(3)
        if any(env.step(np.array([action]) if is_vector else action)[2:4]) and not is_vector:
            env.reset()
    stepscope.finish()
    run = stepscope.open_run()
    assert [finding.severity for finding in of_kind(run, "frozen_frames")] == ["info"]
    assert not run.episodes().spoilt.any()


def test_a_freeze_under_varied_actions_is_a_fault():
    play(stepscope.watch(FreezesAt(gym.make(ROOM), 700)), 4)
    stepscope.finish()
    assert "frozen_frames" in [finding.kind for finding in faults(stepscope.open_run())]


def test_the_blank_frame_that_stopped_a_run_is_an_error():
    env = SceneEnv(tamper=lambda frame, episode, step: frame * ((episode, step) != (2, 7)))
    with pytest.raises(stepscope.AnomalyError), stepscope.start():
        play(stepscope.watch(env, on_anomaly="raise"), 4)
    run = stepscope.open_run()
    assert [finding.severity for finding in of_kind(run, "blank_frames")] == ["error"]
    assert run.episodes().spoilt.tolist() == [False, False, True]


def test_namesakes_are_numbered_in_the_order_of_their_watches():
    envs = [stepscope.watch(SceneEnv(length=5 + index), "actor") for index in range(3)]
    for env in reversed(envs):
        play(env, 1)
    lengths = stepscope.open_run().episodes().set_index("stream").length
    assert lengths.to_dict() == {"actor/0": 5, "actor/1": 6, "actor/2": 7}
