"""A transformer whose work can be scaled: growing_job.py LAYERS SAMPLES EPOCHS"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

layers, samples, epochs = map(int, sys.argv[1:])


class Noise(Dataset):
    def __len__(self):
        return samples

    def __getitem__(self, index):
        return torch.randn(64, 512)


model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(layers))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(epochs):
    for x in DataLoader(Noise(), 8, shuffle=True):
        optimizer.zero_grad()
        model(x.cuda()).square().mean().backward()
        optimizer.step()
