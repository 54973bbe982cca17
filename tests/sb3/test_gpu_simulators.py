"""Vector envs whose tensors claim to be on a GPU. This folder's environment has PyTorch."""

import json

import pytest
import torch

import stepscope
from stacks.scripts import pretend_gpu
from stacks.scripts.batched_sim import Balls
from stacks.scripts.pretend_gpu import on_gpu
from support import cli_in_process, faults, of_kind


class Simulator:
    """Resets within a step, and reuses its buffers. Any wait for the GPU raises."""

    def __init__(self, size, spoil=lambda sim: None):
        self.num_envs, self.sim, self.spoil = size, Balls(size), spoil

    def reset(self):
        self.sim.reset(torch.arange(self.num_envs))
        return self.observe(), {}

    def step(self, actions):
        sim = self.sim
        sim.reset(sim.step(actions))
        return self.observe(), *map(on_gpu, (sim.reward, sim.terminated, sim.truncated)), {}

    def observe(self):
        self.sim.draw()
        self.spoil(self.sim)
        return on_gpu({"state": self.sim.state, "rgb": self.sim.rgb})


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    return pretend_gpu.install(monkeypatch.setattr)


def play(simulator, steps=90):
    envs = stepscope.watch(simulator, "sim")
    envs.reset()
    for _ in range(steps):
        envs.step(torch.randn(simulator.num_envs, 2))
    stepscope.finish()
    return stepscope.open_run()


def unchecked():
    return " ".join(json.loads(cli_in_process("diagnose", "--json").stdout)["unchecked"])


@pytest.mark.parametrize(("size", "lag"), [(8, 0), (8, 7), (300, 3)])
def test_episodes_are_exact_however_late_the_copies_come(stream, size, lag):
    stream.lag, simulator = lag, Simulator(size)
    run = play(simulator)
    episodes = run.episodes()
    assert episodes.length.sum() == simulator.sim.steps
    returns = episodes.query("terminated | truncated").reward
    assert sorted(returns) == pytest.approx(sorted(simulator.sim.returns), abs=1e-3)
    assert faults(run) == []
    assert "the first 4" in unchecked()


def test_a_blank_frame_and_a_nan_are_placed_at_their_steps(stream):
    def spoil(sim):
        if sim.has_failed(env=2, episode=1, step=7):
            sim.rgb[2] = 0
        if sim.has_failed(env=6, episode=1, step=3):
            sim.state[6, 3] = torch.nan

    stream.lag = 4
    run = play(Simulator(8, spoil))
    for kind, place in {"blank_frames": ("sim/2", 1, 7), "non_finite": ("sim/6", 1, 3)}.items():
        first = of_kind(run, kind)[0].occurrences[0]
        assert (first.stream, first.episode, first.first_step) == place


def test_a_gpu_that_fails_is_left_to_the_program_and_its_steps_are_called_unchecked(stream):
    def spoil(sim):
        stream.error = "CUDA error: an illegal memory access" if sim.steps > 8 * 20 else None

    play(Simulator(8, spoil), 30)
    assert "the last steps" in unchecked()


def test_nothing_is_launched_while_a_cuda_graph_is_captured(stream, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    play(Simulator(8), 5)
    assert not {"cat", "to"} & set(stream.calls)
    assert "were not checked" in unchecked()


def test_one_env_whose_reward_is_a_column_of_a_wider_tensor():
    class OneEnv(Simulator):
        is_vector_env = True

        def step(self, actions):
            observation, reward, *rest = super().step(actions)
            return observation, torch.stack([reward, reward], 1)[:, 0], *rest

    simulator = OneEnv(1)
    episodes = play(simulator).episodes().query("terminated | truncated")
    assert episodes.reward.tolist() == pytest.approx(simulator.sim.returns, abs=1e-3)
    assert len(episodes) >= 2
