"""Live modules and callables, measured on the CPU."""

import copy
import os
import signal

import pytest
import torch
from benchmarking import ask, by_mode
from torch import nn

from trainprobe import UsageError, bench


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5), nn.Conv2d(8, 4, 1))


def in_bf16(action):
    """A callable that misbehaves in one mode."""
    return lambda x: action(x) if torch.is_autocast_enabled("cpu") else x * 2


def test_figures_match_a_calculation_by_hand(runner):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32), torch.randn(16, 64)
    rows = by_mode(ask(runner, layer, x, modes="fp32,bf16,bf16-true,tf32"))
    with torch.inference_mode():
        exact = layer(x)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            gap = (layer(x) - exact).abs().max().item()
    fp32, bf16 = rows["fp32"], rows["bf16"]
    assert (fp32.max_error, fp32.speedup, fp32.standing) == (0, 1, "baseline")
    assert bf16.max_absolute_error == pytest.approx(gap)
    assert bf16.max_error == pytest.approx(gap / exact.abs().max().item())
    assert fp32.peak_bytes == 4 * (64 * 32 + 32 + 16 * 64 + 16 * 32)
    assert rows["bf16-true"].peak_bytes == fp32.peak_bytes / 2
    assert fp32.ms_per_sample == pytest.approx(fp32.ms_per_batch / 16)
    assert fp32.samples_per_second == pytest.approx(1e3 / fp32.ms_per_sample)
    assert fp32.tflops == pytest.approx(2 * 16 * 64 * 32 / fp32.ms_per_batch / 1e9)
    assert (rows["tf32"].status, rows["tf32"].ms_per_batch) == ("unsupported", None)


def test_training_leaves_the_caller_alone_and_ignores_dropout(runner):
    model, x = convolutions(), torch.randn(2, 3, 8, 8)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = "bf16-true,channels-last,fp16,fp32"
    result = ask(runner, model, x, train=True, modes=modes, batch_sizes=[2, 5])
    assert [(row.batch_size, row.status) for row in result.rows] == [(2, "ok")] * 4 + [
        (5, "ok")
    ] * 4
    rows = by_mode(result)
    assert rows["fp32"].max_error == 0  # though the modes before it narrowed the weights
    assert rows["channels-last"].max_error < 1e-5 < rows["fp16"].max_error < 0.01
    assert not any("random" in text for text in result.warnings)
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    assert model.training
    assert model[0].weight.grad is None
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("train", [False, True])
def test_an_overflow_names_its_layer_and_is_never_recommended(runner, train):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    nn.init.constant_(model[0].weight, 100)
    nn.init.constant_(model[1].weight, 100)
    nn.init.constant_(model[2].weight, 1e-5)
    result = ask(runner, model, torch.ones(2, 4), modes="fp16,fp32", tolerance=1e9, train=train)
    fp16, fp32 = result.rows
    assert (fp16.status, fp16.max_error) == ("non-finite", None)
    assert "layer 1 (Linear)" in fp16.note
    assert fp16.fp16_headroom == pytest.approx(65504 / 160000, rel=0.01)
    assert (fp32.status, fp32.max_error) == ("ok", 0)
    assert result.recommendations[0].mode == "fp32"
    assert "Infinity" not in result.to_json()


def test_a_closure_is_timed_as_it_is(runner):
    a, b = torch.randn(32, 32), torch.randn(32, 32)
    rows = by_mode(bench(lambda: a @ b, device="cpu", duration="1ms"))
    assert (rows["fp32"].step, rows["fp32"].batch_size) == ("call", 1)
    assert 0 < rows["bf16"].max_error < 0.02
    with pytest.raises(UsageError, match="no batch axis"):
        ask(runner, lambda: a @ b, batch_sizes=4)


def test_a_model_that_writes_to_its_input_starts_afresh_in_each_mode(runner):
    result = ask(runner, lambda x: x.add_(1), torch.zeros(4), modes="fp32,fp32")
    assert [row.max_error for row in result.rows] == [0, 0]


def test_a_callable_without_outputs_has_no_error(runner):
    result = ask(runner, lambda: None, modes="fp32,bf16")
    assert [row.max_error for row in result.rows] == [None, None]
    assert result.recommendations[0].mode == "fp32"


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        (lambda x: 1 / 0, "failed", "ZeroDivisionError"),
        (lambda x: torch.empty(2**60, dtype=torch.uint8), "oom", "out of memory"),
        (lambda x: os.kill(os.getpid(), signal.SIGTERM), "failed", "SIGTERM"),
    ],
)
def test_a_mode_that_fails_is_a_row_and_the_others_go_on(runner, action, status, words):
    result = ask(runner, in_bf16(action), torch.ones(2), modes="bf16,fp32", batch_sizes="1,3")
    assert [row.status for row in result.rows] == [status, "ok"] * 2
    assert words in result.rows[0].note
    assert (result.rows[0].ms_per_batch, result.exit_status) == (None, 0)


def test_a_model_that_always_fails_is_no_answer(runner):
    result = ask(runner, nn.Linear(3, 3), torch.ones(2, 5))
    assert {row.status for row in result.rows} == {"failed"}
    assert (result.exit_status, result.recommendations[0].mode) == (3, None)
    assert "shapes cannot be multiplied" in result.traceback


@pytest.mark.parametrize(
    ("target", "inputs", "words"),
    [
        (nn.Linear(3, 3), (), "needs example inputs"),
        (nn.LazyLinear(3), torch.ones(2, 3), "do not exist yet"),
        (lambda x: x, (x for x in ()), "cannot be sent"),
        ("timm:resnet18", torch.ones(2), "Tensors go with"),
        (3, (), "not int"),
    ],
)
def test_mistakes_are_refused_before_any_work(target, inputs, words):
    with pytest.raises(UsageError, match=words):
        ask(None, target, inputs)
