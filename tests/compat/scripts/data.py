"""The images that several of these scripts train on."""

import torch
from torch import nn


class Images(torch.utils.data.Dataset):
    def __init__(self, count, side=32):
        self.count, self.side = count, side

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.randn(3, self.side, self.side), index % 10


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )
