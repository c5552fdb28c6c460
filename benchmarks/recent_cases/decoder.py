"""The Llama-like decoders of recent.csv, rebuilt from their descriptions. The argument is JSON.

With `course`, it is the model of Stanford's CS336, which spells out its layers, loss and optimizer.
"""

import json
import math
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

case = SimpleNamespace(**json.loads(sys.argv[1]))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(case.width))

    def forward(self, x):
        x = x.float()
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.gain


class Linear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) if case.einsum else super().forward(x)


def silu(x):
    return x * x.sigmoid() if case.einsum else functional.silu(x)


def rotate_pairs(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles[:, torch.arange(case.length, device="cuda"), : even.shape[-1]]
    return torch.stack([cos * even - sin * odd, sin * even + cos * odd], -1).flatten(-2)


def rotate_halves(x, angles):
    first, second = x.chunk(2, -1)
    return (x.float() * angles[0] + torch.cat([second, first], -1).float() * angles[1]).to(x.dtype)


def attend_by_hand(query, key, value, mask):
    scores = torch.where(mask, query @ key.mT / math.sqrt(key.shape[-1]), -math.inf)
    largest = scores.max(-1, keepdim=True)[0] if case.course else scores.amax(-1, keepdim=True)
    weights = (scores - largest).exp()
    return weights / weights.sum(-1, keepdim=True) @ value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([Norm(), Norm()])
        self.projections = nn.ModuleList(Linear(case.width, case.width) for _ in range(4))
        self.gate, self.up = Linear(case.width, case.inner), Linear(case.width, case.inner)
        self.down = Linear(case.inner, case.width)
        if not case.sdpa:
            self.register_buffer("mask", torch.ones(case.length, case.length, dtype=torch.bool))

    def forward(self, x, angles):
        normed = self.norms[0](x)
        heads = (p(normed).unflatten(-1, (case.heads, -1)) for p in self.projections[:3])
        query, key, value = (each.transpose(1, 2) for each in heads)
        rotate = rotate_pairs if case.course else rotate_halves
        inputs = rotate(query, angles), rotate(key, angles), value
        if case.sdpa:
            mixed = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        else:
            mixed = attend_by_hand(*inputs, self.mask)
        x = x + self.projections[3](mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(case.words, case.width)
        self.blocks = nn.ModuleList(Block() for _ in range(case.layers))
        self.norm, self.head = Norm(), Linear(case.width, case.words)
        self.register_buffer("angles", torch.ones(2, case.length, case.width // case.heads))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            if case.checkpoint:
                x = checkpoint(block, x, self.angles, use_reentrant=False)
            else:
                x = block(x, self.angles)
        return self.head(self.norm(x))


class CopyingAdamW(torch.optim.Optimizer):
    """One source's optimizer makes a new tensor for every term: 17 operators for each weight."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad
            mean = 0.9 * state.get("mean", torch.zeros_like(weight)) + 0.1 * gradient
            square = 0.99 * state.get("square", torch.zeros_like(weight)) + 0.01 * gradient.square()
            weight -= 1e-3 * mean / (square.sqrt() + 1e-8)
            weight -= 1e-5 * weight
            state.update(mean=mean, square=square)


def cross_entropy_by_hand(logits, targets):
    shifted = logits - logits.max(-1, keepdim=True)[0]
    surprise = -(shifted - shifted.exp().sum(-1, keepdim=True).log())
    return surprise.gather(-1, targets[:, None]).mean()


torch.backends.cuda.matmul.allow_tf32 = case.tf32
with torch.device("cuda"):
    model = torch.compile(Decoder()) if case.compiled else Decoder()
    tokens = torch.randint(case.words, (case.batch, case.length))
if case.copies:
    optimizer = CopyingAdamW(model.parameters(), {})
else:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=not case.course)
scaler = torch.amp.GradScaler(enabled=bool(case.half))
cross_entropy = cross_entropy_by_hand if case.course else functional.cross_entropy


def step():
    optimizer.zero_grad()
    with torch.autocast("cuda", getattr(torch, case.half or "float16"), enabled=bool(case.half)):
        logits = model(tokens)
        loss = cross_entropy(logits.flatten(0, 1), tokens.flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


for _ in range(3):
    step()
    torch.cuda.synchronize()
