import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess

# 16 MiB of weights. A batch of n takes 4 KiB a sample at the input, and 8 KiB in between.
PREAMBLE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024)).cuda()
optimizer = torch.optim.Adam(model.parameters())

class Samples(Dataset):
    def __init__(self, count, rows=lambda index: 1):
        self.count, self.rows = count, rows
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return torch.zeros(1, 1).expand(self.rows(index), 1024)

def batch(n):
    return torch.randn(n, 1024, device="cuda")

def step(x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""


@pytest.fixture
def verdict(runner):
    def ask(target, epochs=None, settings=(), **where):
        where = where if "device" in where else {"gpu": "t4"} | where
        (trial,) = Where(**where).trials(make_target(target, settings=settings))
        return assess(runner, trial, epochs).fit

    return ask


@pytest.fixture
def program(script, verdict):
    """The verdict on a program that follows the preamble."""
    return lambda body, **where: verdict(script(PREAMBLE, body), **where)


@pytest.fixture
def line(tmp_path):
    """Where in the program some text stands."""

    def find(text):
        lines = (tmp_path / "train.py").read_text().splitlines()
        return f"train.py:{next(i for i, each in enumerate(lines, 1) if text in each)}"

    return find
