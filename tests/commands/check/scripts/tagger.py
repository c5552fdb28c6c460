"""A small transformer over padded tokens, with tied weights and a table of positions."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_args().seed)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 16, padding_idx=0)
        self.positions = nn.Embedding(48, 16)
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.head = nn.Linear(16, 500, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, mask, targets=None):
        length = ids.shape[1]
        h = self.words(ids) + self.positions(torch.arange(length, device=ids.device))
        scores = self.query(h) @ self.key(h).transpose(1, 2) / 4
        scores = scores.masked_fill(mask[:, None] == 0, float("-inf"))
        logits = self.head(h + scores.softmax(-1) @ self.value(h))
        if targets is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.transpose(1, 2), targets), "logits": logits}


model = Tagger()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
for _ in range(6):
    ids = torch.randint(1, 40, (4, 12))
    mask = torch.ones_like(ids)
    optimizer.zero_grad()
    model(ids, mask, ids.roll(1, 1))["loss"].backward()
    optimizer.step()
