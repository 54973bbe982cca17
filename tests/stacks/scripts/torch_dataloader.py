# /// stack
# title = "A PyTorch loop with a DataLoader and no env"
# environment = "main"
# library = "torch"
# fault = "stall"
# ///
"""Trains a classifier, and validates it after each epoch. With `--fault`, a worker hangs once."""

import json
import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

BATCH = 16
FAULT = {"stream": "batches", "episode": 2, "first_step": 12}
HANG_SECONDS = float(os.environ.get("HANG_SECONDS", "8")) if "--fault" in sys.argv else 0


class Points(Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 8)
        self.hangs_at = None

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if index == self.hangs_at:
            read_from_a_dead_mount()
        return self.points[index], (self.points[index].sum() > 0).long()


def read_from_a_dead_mount():
    time.sleep(HANG_SECONDS)


torch.manual_seed(0)
train = DataLoader(Points(30 * BATCH), BATCH, num_workers=2)
validation = DataLoader(Points(5 * BATCH), BATCH, num_workers=1)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
steps = 0
for epoch in range(4):
    is_faulty = epoch == FAULT["episode"]
    train.dataset.hangs_at = (FAULT["first_step"] - 1) * BATCH if is_faulty else None
    for points, labels in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        steps += 1
    with torch.no_grad():
        right = sum((model(points).argmax(1) == labels).sum() for points, labels in validation)
    print(f"epoch {epoch}: accuracy {right / len(validation.dataset):.2f}")
print("STACK", json.dumps(FAULT if HANG_SECONDS else {"steps": steps}))
