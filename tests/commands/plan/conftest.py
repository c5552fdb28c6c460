import pytest
from sharing import Sharing

from trainprobe.commands.plan import candidates, command
from trainprobe.records.trial import TimingOptions

# Programs here do not take time; they move the clock. So a plan for them has one right answer,
# however busy the machine is.
CLOCK = """
import time, torch
real_clock, spent = time.perf_counter, [0]
def spend(seconds):
    spent[0] += seconds
if torch.cuda.is_available():
    spend = time.sleep  # which the virtual GPU counts without waiting
else:
    time.perf_counter = lambda: real_clock() + spent[0]
"""
MODEL = """
import sys, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
device = "cuda" if torch.cuda.is_available() else "cpu"

class Data(Dataset):
    def __init__(self, size, seconds=0):
        self.size, self.seconds = size, seconds
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        spend(self.seconds)
        return torch.ones(4)

class Net(torch.nn.Linear):
    def forward(self, x):
        spend((100 if self.training else 20) * (device == "cpu"))
        return super().forward(x.to(device))

model = Net(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(x):
    model.train()
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()

@torch.no_grad()
def validate(loader):
    model.eval()
    for x in loader:
        model(x)

class Slow:
    def __reduce__(self):
        spend(300)
        return int, ()

def save():
    torch.save([model.state_dict(), Slow()], "best.pt")
"""


@pytest.fixture
def clocked(script):
    """Writes a program that has `spend(seconds)`."""
    return lambda *parts, name="train.py": script(CLOCK, *parts, name=name)


@pytest.fixture
def program(clocked):
    """Writes one whose steps take 100 s, validation batches 20 s and saves 300 s."""
    return lambda *parts: clocked(MODEL, *parts)


@pytest.fixture
def planned(runner, monkeypatch):
    """Plans with the shared runner, and without timing the imports again."""
    monkeypatch.setattr(candidates, "import_seconds", lambda trial: 0.0)
    monkeypatch.setattr(command, "slowdown", lambda: 1.0)
    monkeypatch.setattr(command, "TIMING", TimingOptions(0.1, 0.1))

    def run(target, budget, *, gpu=None, **options):
        where = {"gpu": gpu} if gpu else {"device": "cpu"}
        return command.plan(target, budget=budget, **where, **options, _caller=Sharing(runner))

    return run
