"""Real values equal the CPU's, and the fast path allocates exactly as they do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(16, 8, 2, batch_first=True, bidirectional=True, **options)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [6, 5, 3, 2], batch_first=True)
        return self.rnn(x)[0].sum(1) + self.rnn(packed)[0].data.mean()


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(16, 8), nn.GRUCell(8, 8)

    def forward(self, x):
        state = hidden = None
        for step in x.unbind(1):
            state = self.lstm(step, state)
            hidden = self.gru(state[0], hidden)
        return hidden


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.block = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16), nn.GELU())

    def forward(self, x):
        x = checkpoint(self.block, self.first(x), use_reentrant=False)
        return checkpoint(self.block, x, use_reentrant=True)


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 16)

    def forward(self, x):
        tokens = (x[..., 0].abs() * 4).long() % 10
        rows = self.table(tokens)[tokens > 1]
        return rows[rows.sum(1).argsort()].cumsum(0) + torch.unique(tokens).sum()


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2, 2),
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.InstanceNorm2d(4), nn.SiLU(),
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5),
    )  # fmt: skip


SEQUENCE, IMAGE = (4, 6, 16), (4, 3, 16, 16)
MODELS = {
    "convolutional": (convolutional, IMAGE),
    "channels-last": (lambda: convolutional().to(memory_format=torch.channels_last), IMAGE),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), SEQUENCE),
    "lstm": (lambda: Recurrent(nn.LSTM), SEQUENCE),
    "gru": (lambda: Recurrent(nn.GRU), SEQUENCE),
    "rnn": (lambda: Recurrent(nn.RNN), SEQUENCE),
    "cells": (Cells, SEQUENCE),
    "checkpointed": (Checkpointed, SEQUENCE),
    "selecting": (Selecting, SEQUENCE),
}


def train(name, device, optimizer=torch.optim.SGD, autocast=None, **options):
    build, shape = MODELS[name]
    torch.manual_seed(0)
    model = build().to(device)
    optimizer = optimizer(model.parameters(), lr=0.01, **options)
    scaler = torch.amp.GradScaler(device, init_scale=8, enabled=autocast == torch.float16)
    losses = []
    for _ in range(3):
        x = torch.randn(shape).to(device)
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = (model(x) - 0.3).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def trace(card):
    return [(a.requested, a.address, a.born, a.died) for a in card.ledger.allocations]


@pytest.mark.parametrize("name", MODELS)
def test_real_values_match_the_cpu_and_the_fast_path(name, use):
    expected = train(name, "cpu", momentum=0.9)
    card = use(values="real")
    assert train(name, "cuda", momentum=0.9) == pytest.approx(expected, rel=1e-5)
    real = trace(card)
    card = use(values="fast")
    # A model this small is computed exactly, on demand.
    assert train(name, "cuda", momentum=0.9) == pytest.approx(expected, rel=1e-5)
    assert trace(card) == real


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}, {"amsgrad": True}])
def test_adam_in_each_implementation(options, use):
    use(values="real")
    expected = train("transformer", "cpu", torch.optim.AdamW, **options)
    assert train("transformer", "cuda", torch.optim.AdamW, **options) == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize("gpu", ["t4", "a100-40gb", "h100"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["convolutional", "transformer", "lstm", "checkpointed"])
def test_mixed_precision_stays_close(name, dtype, gpu, use):
    expected = train(name, "cpu")
    use(gpu, "real")
    assert train(name, "cuda", autocast=dtype) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_really_skips_the_step(fused, use):
    use(values="real")
    model = nn.Linear(4, 4).cuda()
    before = copy.deepcopy(model)
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(torch.full((2, 4), 100.0, device="cuda")).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert torch.equal(model.weight, before.weight)


def test_large_layers_are_guessed_and_the_guess_is_disclosed(card):
    scores = nn.Linear(2048, 8).cuda()(torch.randn(8192, 2048, device="cuda"))
    chosen = scores.topk(2).indices
    counts = torch.bincount(chosen.flatten()).tolist()
    assert sum(counts) == 2 * 8192
    assert min(counts) > 1500  # spread over the experts, not collapsed onto one
    assert [guess.kind for guess in card.guesses] == ["shape"]


def test_a_guess_is_the_same_each_time_it_is_read():
    mask = (torch.randn(4096, 4096, device="cuda") @ torch.randn(4096, 8, device="cuda")) > 0
    assert mask.nonzero().shape[0] == mask.sum().item() == len(mask.float()[mask])


def test_guessed_values_look_healthy():
    logits = nn.Linear(512, 50_000).cuda()(torch.randn(4096, 512, device="cuda"))
    loss = F.cross_entropy(logits, torch.zeros(4096, dtype=torch.long, device="cuda"))
    assert 0 < loss.item() < 20
    assert torch.isfinite(logits).all() and not logits.isnan().any()


def test_known_integers_give_exact_shapes(card):
    labels = torch.tensor([-100, 3, -100, 5] * 1000).cuda()
    hidden = nn.Linear(4096, 4096).cuda()(torch.randn(4000, 4096, device="cuda"))
    assert hidden[labels != -100].shape == (2000, 4096)
    assert not card.guesses


def test_a_later_write_does_not_change_an_earlier_result():
    x = torch.ones(4, device="cuda")
    y = x + 1
    x[1:3].mul_(5)
    assert (y.tolist(), x.tolist()) == ([2, 2, 2, 2], [1, 5, 5, 1])


def test_random_numbers_follow_the_seed_whenever_they_are_read():
    torch.manual_seed(1)
    first, second = torch.rand(3, device="cuda"), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    assert torch.equal(torch.rand(3, device="cuda"), first)
    assert not torch.equal(first, second)


def test_a_guard_against_nan_makes_up_no_numbers(monkeypatch):
    from trainprobe.gpu.device import plausible

    layer = torch.nn.Linear(1024, 1024).cuda()
    output = layer(torch.randn(512, 1024, device="cuda")) * 2
    monkeypatch.setattr(plausible, "storage", lambda *args: pytest.fail("it made them up"))
    assert output.isfinite().all() and not (output.isnan() | output.isinf()).any()
