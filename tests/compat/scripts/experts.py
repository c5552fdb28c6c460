"""A hand-written mixture of experts, whose shapes depend on its router's choices."""

import torch
from torch import nn

STEPS = 50_000
WIDTH = 128


class Experts(nn.Module):
    def __init__(self, count=8):
        super().__init__()
        self.router = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(count)
        )

    def forward(self, tokens):
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), Experts()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(STEPS):
    tokens = torch.randn(4096, WIDTH, device="cuda")
    nn.functional.mse_loss(model(tokens), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 1000 == 999:
        with torch.no_grad():
            print(model(tokens).std().item())
        torch.save(model.state_dict(), "experts.pt")
