"""A narrow EfficientNet, with stochastic depth and biases that batch norm cancels."""

import argparse

import torch
from torch.nn import functional as F
from torchvision.models.efficientnet import EfficientNet, MBConvConfig

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_args().seed)

stages = [MBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(4, 3, 2, 8, 16, 3)]
model = EfficientNet(stages, dropout=0.2, stochastic_depth_prob=0.8, num_classes=5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for _ in range(12):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(2, 3, 32, 32)), torch.randint(5, (2,))).backward()
    optimizer.step()
