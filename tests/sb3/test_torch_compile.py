"""A program that steps its env inside `torch.compile` runs under the launcher as it does alone."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

PROGRAM = """
import sys
import gymnasium as gym
import torch

class Env(gym.Env):
    def reset(self, *, seed=None, options=None):
        self.x = torch.zeros(3)
        return self.x, {}

    def step(self, action):
        self.x = self.x + action.sin()
        return self.x, self.x.sum(), False, False, {}

env = gym.Wrapper(Env()) if sys.argv[1] == "wrapped" else Env()
graphs = []

def count_graphs(graph, inputs):
    graphs.append(graph)
    return graph.forward

@torch.compile(backend=count_graphs, fullgraph=True)
def rollout(action):
    for _ in range(3):
        reward = env.step(action * 2)[1]
    return reward

env.reset()
for _ in range(10):
    reward = rollout(torch.ones(3))
    env.step(torch.ones(3))
print(float(reward), len(graphs))
"""


@pytest.mark.parametrize("kind", ["bare", "wrapped"])
def test_compiled_steps_pass_through_and_are_listed_as_unchecked(tmp_path, kind):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM)
    command = [sys.executable, str(script), kind]
    launcher = [sys.executable, "-m", "stepscope", "run", "--store", str(tmp_path / "runs"), "--"]

    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    recorded = subprocess.run([*launcher, *command], capture_output=True, text=True, check=True)

    assert recorded.stdout == alone.stdout
    assert recorded.stdout.split()[1] == "1"
    assert "inside code that `torch.compile` traced" in recorded.stderr
    assert "(10 steps" in recorded.stderr
