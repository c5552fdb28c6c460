"""A healthy script with a data set, a schedule, a validation and a last save."""

import argparse
import math  # noqa: F401 (for the edits)

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_args().seed)
device = "cpu"
EPOCHS, SAMPLES = 4, 480


class Rows(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 8)
        self.y = self.x[:, :3].argmax(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def evaluate():
    model.eval()
    with torch.no_grad():
        right = [(model(x.to(device)).argmax(1).cpu() == y).float().mean() for x, y in scored]
    return torch.stack(right).mean().item()


train, held = Rows(SAMPLES), Rows(96)
loader = DataLoader(train, batch_size=8, shuffle=False)
scored = DataLoader(held, batch_size=8)
layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
steps = EPOCHS * len(loader)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
step = 0
for epoch in range(EPOCHS):
    model.train()
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        step += 1
    score = evaluate()
    print(epoch, score)
torch.save(model.state_dict(), "last.pt")
