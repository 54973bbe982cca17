"""A tiny batched simulator for the stand-ins: balls that roll, each under its own camera."""

import torch

SIDE = 32


class Balls:
    """Writes into the same buffers at every step, and keeps its own count of returns."""

    def __init__(self, size, max_steps=40):
        torch.manual_seed(0)
        self.max_steps = max_steps
        self.state, self.reward = torch.zeros(size, 4), torch.zeros(size)
        self.rgb = torch.zeros(size, SIDE, SIDE, 3, dtype=torch.uint8)
        self.terminated, self.truncated = torch.zeros(2, size, dtype=torch.bool)
        self.length = torch.zeros(size, dtype=torch.long)
        self.episode = torch.full((size,), -1)
        self.total, self.returns, self.steps = torch.zeros(size), [], 0

    def reset(self, ids):
        self.state[ids] = torch.rand(len(ids), 4) - 0.5
        self.length[ids], self.total[ids] = 0, 0
        self.episode[ids] += 1

    def step(self, push):
        self.state[:, 2:] += 0.1 * push
        self.state[:, :2] += 0.1 * self.state[:, 2:]
        self.length += 1
        self.steps += len(push)
        self.reward.copy_(1 - self.state[:, :2].norm(dim=1))
        self.total += self.reward
        self.terminated.copy_((self.state[:, :2].abs() > 1.5).any(1) & (self.length > 25))
        self.truncated.copy_(self.length >= self.max_steps)
        ended = (self.terminated | self.truncated).nonzero()[:, 0]
        self.returns += self.total[ended].tolist()
        return ended

    def draw(self):
        axis = torch.linspace(-2, 2, SIDE)
        x, y = (self.state[:, index, None, None] for index in (0, 1))
        glow = torch.exp(-((axis - x) ** 2 + (axis[:, None] - y) ** 2) / 2)
        self.rgb.copy_((40 * (axis + 2) + 90 * glow)[..., None] * torch.tensor([1, 0.8, 0.6]))

    def has_failed(self, env, episode, step):
        return self.episode[env] == episode and self.length[env] >= step
