"""A Job instead of a script: trainprobe fit --gpu t4 examples/job.py:job --batch-size 256"""

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

WIDTH = 64


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


def model():
    return nn.Sequential(
        block(3, WIDTH), block(WIDTH, WIDTH), nn.Flatten(), nn.Linear(WIDTH * 8 * 8, 10)
    )


def batch(n):
    return torch.randn(n, 3, 32, 32), torch.randint(10, (n,))


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels, label_smoothing=0.1)


job = trainprobe.Job(
    model=model,
    batch=batch,
    loss=loss,
    optimizer=lambda params: torch.optim.AdamW(params, lr=1e-3),
    samples=50_000,
)
