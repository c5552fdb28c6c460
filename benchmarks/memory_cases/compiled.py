"""The compiled runs of recent.csv, rebuilt from their descriptions. The argument is JSON."""

import json
import math
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

case = SimpleNamespace(**json.loads(sys.argv[1]))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(case.width))

    def forward(self, x):
        x = x.float()
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.gain


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return (x.float() * angles[0] + torch.cat([second, first], -1).float() * angles[1]).to(x.dtype)


def attend_by_hand(query, key, value, mask):
    scores = torch.where(mask, query @ key.mT / math.sqrt(key.shape[-1]), -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([Norm(), Norm()])
        self.projections = nn.ModuleList(linear(case.width, case.width) for _ in range(4))
        self.gate, self.up = linear(case.width, case.inner), linear(case.width, case.inner)
        self.down = linear(case.inner, case.width)
        if not case.sdpa:
            self.register_buffer("mask", torch.ones(case.length, case.length, dtype=torch.bool))

    def forward(self, x, angles):
        normed = self.norms[0](x)
        heads = (p(normed).unflatten(-1, (case.heads, -1)) for p in self.projections[:3])
        query, key, value = (each.transpose(1, 2) for each in heads)
        inputs = rotate(query, angles), rotate(key, angles), value
        if case.sdpa:
            mixed = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        else:
            mixed = attend_by_hand(*inputs, self.mask)
        x = x + self.projections[3](mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(case.words, case.width)
        self.blocks = nn.ModuleList(Block() for _ in range(case.layers))
        self.norm, self.head = Norm(), linear(case.width, case.words)
        self.register_buffer("angles", torch.ones(2, case.length, case.width // case.heads))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles)
        return self.head(self.norm(x))


def train_decoder():
    model = torch.compile(Decoder())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=case.foreach)
    scaler = torch.amp.GradScaler(enabled=case.fp16)
    tokens = torch.randint(case.words, (case.batch, case.length))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=case.fp16):
            logits = model(tokens)
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def differentiate_llama():
    from transformers import LlamaConfig, LlamaModel

    torch._functorch.config.activation_memory_budget = case.budget
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8}
    model = torch.compile(LlamaModel(LlamaConfig(vocab_size=1000, use_cache=False, **sizes)))
    tokens = torch.randint(1000, (case.batch, case.length))
    return lambda: model(tokens).last_hidden_state.sum().backward()


def infer_timm():
    import timm

    model = torch.compile(timm.create_model(case.name).eval())
    images = torch.randn(case.batch, 3, case.length, case.length)
    return torch.no_grad()(torch.autocast("cuda")(lambda: model(images)))


torch.backends.cuda.matmul.allow_tf32 = case.tf32
torch.backends.cudnn.benchmark = case.kind == "timm"
with torch.device("cuda"):
    step = {"decoder": train_decoder, "llama": differentiate_llama, "timm": infer_timm}[case.kind]()
for _ in range(4):
    step()
    torch.cuda.synchronize()
