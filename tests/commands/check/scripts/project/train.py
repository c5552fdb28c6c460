"""A healthy project of three modules, with its settings in a dataclass."""

import sys
from dataclasses import dataclass

import torch
from engine import Engine
from readings import KINDS, make_loaders
from torch import nn


@dataclass
class Settings:
    seed: int
    device: str = "cuda"
    windows: int = 40_200
    batch: int = 20
    rounds: int = 25
    rate: float = 5e-3


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(4, 8, 3), nn.GELU(), nn.Flatten())
        self.norm, self.drop = nn.BatchNorm1d(32), nn.Dropout(0.2)
        self.out = nn.Linear(32, len(KINDS))

    def forward(self, signal):
        return self.out(self.drop(self.norm(self.features(signal))))


if __name__ == "__main__":
    settings = Settings(seed=int(sys.argv[-1]))
    torch.manual_seed(settings.seed)
    engine = Engine(Recogniser(), make_loaders(settings), settings)
    engine.fit()
    engine.report()
