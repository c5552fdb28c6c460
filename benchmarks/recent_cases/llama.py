"""Llama 3 compiled block by block, as torchtitan and torchtune train it. The argument is JSON."""

import itertools
import json
import os
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

case = SimpleNamespace(**json.loads(sys.argv[1]))
is_sharded, aten = "RANK" in os.environ, torch.ops.aten
WIDTH, INNER, LAYERS = {"8B": (4096, 14336, 32), "3B": (3072, 8192, 28)}[case.size]
WORDS, HEAD, KEY_HEADS, CHUNKS = 128256, 128, 8, 8
DOCUMENT = 256  # tokens in each packed text, which the source does not record


class Norm(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x) * self.weight


def rotate(x, turns):
    pairs = x.float().unflatten(-1, (-1, 2))
    if is_sharded:
        return torch.view_as_real(torch.view_as_complex(pairs) * turns).flatten(3).to(x)
    (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).to(x)


def attend(query, key, value):
    key, value = (each.repeat_interleave(query.shape[2] // KEY_HEADS, 2) for each in (key, value))
    heads = (each.transpose(1, 2) for each in (query, key, value))
    if not is_sharded:
        return flex_attention(*heads, block_mask=packing)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # which the torch of that time chose
        return functional.scaled_dot_product_attention(*heads, is_causal=True)


def keep_attention_and_every_other_product():
    products = itertools.count(1)

    def policy(context, op, *args, **kwargs):
        if op is aten.mm.default:
            return next(products) % 2 == 1
        return op is aten._scaled_dot_product_flash_attention.default

    return create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([Norm(WIDTH), Norm(WIDTH)])
        outputs = (WIDTH, KEY_HEADS * HEAD, KEY_HEADS * HEAD, WIDTH, INNER, INNER)
        self.inward = nn.ModuleList(nn.Linear(WIDTH, size, False) for size in outputs)
        self.down = nn.Linear(INNER, WIDTH, False)

    def compute(self, x):
        *projections, mix, gate, up = self.inward
        normed = self.norms[0](x)
        query, key, value = (each(normed).unflatten(-1, (-1, HEAD)) for each in projections)
        mixed = attend(rotate(query, turns), rotate(key, turns), value)
        x = x + mix(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(gate(normed)) * up(normed))

    def forward(self, x):
        policy = {"context_fn": keep_attention_and_every_other_product} if is_sharded else {}
        if case.checkpoint:
            return checkpoint(self.compute, x, use_reentrant=False, **policy)
        return self.compute(x)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), Norm(WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, WORDS, False)
        if case.size == "3B":
            self.head.weight = self.words.weight

    def forward(self, tokens):
        hidden = self.norm(self.blocks(self.words(tokens)))
        if case.chunked:
            return [self.head(part) for part in hidden.chunk(CHUNKS, 1)]
        return [self.head(hidden) if is_sharded else self.head(hidden).float()]


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def update_at_once(weight):
    optimizer = torch.optim.AdamW([weight], fused=True)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())


os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{is_sharded}"
with torch.device("meta"):
    model = Llama().to(torch.float32 if is_sharded else torch.bfloat16)
for block in model.blocks:
    block.compile()
if is_sharded:
    torch.distributed.init_process_group("nccl")
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.blocks:
        fully_shard(block, mp_policy=mixed, reshard_after_forward=block is not model.blocks[-1])
    fully_shard(model, mp_policy=mixed, reshard_after_forward=False)
model.to_empty(device="cuda")
with torch.device("cuda"):
    tokens = torch.randint(WORDS, (case.batch, case.length))
    turns = torch.ones(case.length, 1, HEAD // 2, 2)
if is_sharded:
    turns = torch.view_as_complex(turns)
else:
    model.head.weight, cross_entropy = model.words.weight, torch.compile(cross_entropy)
    packing = create_block_mask(
        lambda b, h, q, k: (q >= k) & (q // DOCUMENT == k // DOCUMENT), 1, 1, *[case.length] * 2
    )
for weight in model.parameters() if case.early else ():
    update_at_once(weight)
optimizer = torch.optim.AdamW(model.parameters(), fused=not is_sharded or None)

for _ in range(3):
    logits = model(tokens)
    loss = sum(map(cross_entropy, logits, tokens.chunk(len(logits), 1)))
    del logits
    loss.backward()
    if is_sharded:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    if not case.early:
        optimizer.step()
        optimizer.zero_grad()
