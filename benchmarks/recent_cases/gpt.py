"""The GPT-2 of recent.csv in bf16, with an untied head. The argument is JSON."""

import json
import os
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

case = SimpleNamespace(**json.loads(sys.argv[1]))
WIDTH, HEADS, LAYERS, DROPOUT = 768, 12, 12, 0.1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *layers, nn.Dropout(DROPOUT))

    def forward(self, x):
        heads = self.project(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, None, DROPOUT, True)
        x = x + functional.dropout(self.mix(mixed.transpose(1, 2).flatten(2)), DROPOUT)
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(case.words, WIDTH), nn.Embedding(case.length, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, case.words, bias=False)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(case.length, device="cuda"))
        return self.head(self.blocks(functional.dropout(x, DROPOUT)))


with torch.device("cuda"):
    model = Gpt().bfloat16()
    tokens = torch.randint(case.words, (case.batch, case.length))
model = torch.compile(model) if case.compiled else model
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(20):
    optimizer.zero_grad()
    functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
