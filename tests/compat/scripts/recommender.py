"""Matrix factorisation with sparse gradients."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(100_000, 32, sparse=True)
        self.items = nn.EmbeddingBag(20_000, 32, sparse=True)

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(-1)


model = Factors().cuda()
optimizer = getattr(torch.optim, sys.argv[1])(list(model.parameters()), lr=0.01)
rows = 200_000
ratings = torch.randint(100_000, (rows,)), torch.randint(20_000, (rows, 4)), torch.rand(rows)
loader = DataLoader(TensorDataset(*ratings), 256, shuffle=True)
for epoch in range(20):
    for users, items, stars in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(users.cuda(), items.cuda()), stars.cuda()).backward()
        optimizer.step()
    with torch.no_grad():
        print(epoch, model(users.cuda(), items.cuda()).mean().item())
    torch.save(model.state_dict(), "factors.pt")
