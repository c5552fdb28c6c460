"""A GAN whose critic steps twice as often, with a moving average of the generator."""

import argparse
import copy

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(), nn.Linear(16, 1))
average = copy.deepcopy(generator)
for_generator = torch.optim.Adam(generator.parameters(), lr=2e-4)
for_critic = torch.optim.Adam(critic.parameters(), lr=2e-4)
parts = [generator, critic, for_generator, for_critic, average]
start = 0
if args.resume:
    states, random, start = torch.load(args.resume)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(random)

for step in range(start, 8):
    for _ in range(2):
        fake = generator(torch.randn(8, 4))
        for_critic.zero_grad()
        F.softplus(-critic(torch.randn(8, 2) + 3)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        for_critic.step()
    for_generator.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    for_generator.step()
    for mean, weight in zip(average.parameters(), generator.parameters(), strict=True):
        mean.data.lerp_(weight.data, 0.1)
    if step == 2:
        states = [part.state_dict() for part in parts]
        torch.save((states, torch.get_rng_state(), step + 1), "last.pt")
