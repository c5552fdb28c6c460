"""Compiled code, through the real Inductor. Each distinct graph takes it about a second."""

import functools
import gc
import logging
import math
import os
import time

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trainprobe.gpu.compiler import analyst, pieces, regions, traces
from trainprobe.gpu.timing.kernels import Setting
from trainprobe.gpu.timing.predict import Lanes
from trainprobe.gpu.timing.work import kernels_of

MIB = 1 << 20
ROWS, WIDTH = 1024, 256
SIZE = ROWS * WIDTH * 4


def data(rows=ROWS, grad=True):
    return torch.randn(rows, WIDTH, device="cuda", requires_grad=grad)


def kept(function, *args):
    """The bytes that a call leaves allocated, and its result."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    result = function(*args)
    return torch.cuda.memory_allocated() - before, result


def peak(function, *args):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*args)
    return torch.cuda.max_memory_allocated() - before


def chain(x):
    return x.sin().cos().exp().tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def blocks(count, card):
    model = nn.Sequential(*(Block() for _ in range(count))).cuda()
    model(data()).sum().backward()  # cuBLAS takes its workspaces
    model.zero_grad()
    return model


@pytest.fixture
def asked(monkeypatch):
    """The traces that go to Inductor from now on."""
    traces, send = [], analyst.analyst._send
    monkeypatch.setattr(analyst.analyst, "_send", lambda t, s: traces.append(t) or send(t, s))
    return traces


def test_a_chain_is_one_kernel_that_saves_only_its_input(card, called):
    x = data()
    assert kept(chain, x)[0] == 3 * SIZE
    card.sequence.clear()
    size, y = kept(torch.compile(chain), x)
    assert (size, called()) == (SIZE, ["fused"])
    assert card.operators[card.sequence[0]].arguments["bytes"] == 2 * SIZE
    y.sum().backward()
    assert (x.grad.shape, card.doubts) == (x.shape, {})


def test_other_sizes_reuse_the_analysis(asked):
    compiled = torch.compile(chain)
    compiled(data())
    asked.clear()
    assert [kept(compiled, data(rows))[0] for rows in (512, 4096)] == [SIZE // 2, 4 * SIZE]
    assert asked == []


def test_values_and_python_effects_are_those_of_an_eager_run():
    seen = []

    @torch.compile
    def count(mask):
        seen.append(torch.compiler.is_compiling())
        return (mask > 2).sum() + 1

    assert [int(count(torch.arange(n, device="cuda"))) for n in (5, 9)] == [3, 7]
    assert (seen, torch.compiler.is_compiling()) == ([True, True], False)


def test_inference_mode_is_compiled_too(card, called):
    x = data(grad=False)
    with torch.inference_mode():
        size, _ = kept(torch.compile(lambda x: chain(x.t().reshape(-1).to("cuda", torch.half))), x)
    assert (size, called()[-1:], card.doubts) == (SIZE // 2, ["fused"], {})


def test_a_read_breaks_the_graph_and_gradients_cross_the_break(card, called):
    def broken(x):
        first, second = chain(x).chunk(2)
        return chain(first * second) if first.sum().item() < 1e30 else x

    x = data()
    y = torch.compile(broken)(x)
    assert "sin" not in called()
    y.sum().backward()
    assert x.grad.shape == x.shape
    assert any("breaks" in text and "broken" in text for text in card.assumptions)
    assert card.doubts == {}


def test_selecting_by_a_mask_keeps_its_gradient(card):
    x, rows = data(), torch.arange(ROWS, device="cuda") < 10
    y = torch.compile(lambda x: chain(chain(x)[rows]))(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape, card.doubts) == ((10, WIDTH), x.shape, {})


def test_a_disabled_function_runs_between_graphs(called):
    middle = torch.compiler.disable(lambda x: x.abs())
    x = data()
    torch.compile(lambda x: chain(middle(chain(x))))(x)
    assert called()[-3:] == ["fused", "abs", "fused"]


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (lambda: print(end=""), "print"),
        (lambda: logging.getLogger().debug("here"), "logging.getLogger"),
        (lambda: time.time(), "time.time"),
        (lambda: psutil.virtual_memory(), "psutil.virtual_memory"),
        (lambda: [math.sqrt(2), "a b".upper(), os.environ.get("HOME")], None),
    ],
)
def test_a_call_that_dynamo_cannot_trace_breaks_the_graph(card, called, act, name):
    def noisy(x):
        x = chain(x)
        act()
        return chain(x)

    torch.compile(noisy)(data())
    assert called().count("fused") == (2 if name else 1)
    assert any(f"it calls {name}" in text for text in card.assumptions) == bool(name)
    assert any("Dynamo itself did not run" in text for text in card.assumptions)
    torch.compile(noisy, fullgraph=True)(data())
    assert any("fullgraph" in text for text in card.warnings) == bool(name)


def test_a_signals_handler_in_the_middle_of_an_operator_is_no_break(card, called, monkeypatch):
    def interrupted(tensor):
        time.time()
        return form_of(tensor)

    form_of = traces.Form.of
    monkeypatch.setattr(traces.Form, "of", interrupted)
    torch.compile(lambda x: chain(chain(x)))(data())
    assert called().count("fused") == 1


def test_a_break_in_a_loop_leaves_that_function_eager_and_compiles_what_it_calls(card, called):
    @torch.compile
    def looping(x):
        for _ in range(2):
            x = chain(x.abs())
            print(end="")
        return x.neg().sqrt()

    x = data()
    looping(x)
    card.sequence.clear()
    looping(x)
    assert called() == ["abs", "fused", "abs", "fused", "neg", "sqrt"]


def test_an_input_that_is_changed_in_place_keeps_its_history():
    x = data()
    y = x * 2
    torch.compile(lambda y: y.relu_().mul(3).sum())(y).backward(retain_graph=True)
    x.grad = None
    y.sum().backward()
    assert x.grad is not None


def test_a_function_with_its_own_backward_is_named(card):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    x = data()
    torch.compile(lambda x: chain(Double.apply(chain(x))))(x).sum().backward()
    (warning,) = card.warnings
    assert x.grad is not None
    assert "Double" in warning
    assert "either direction" in warning


@pytest.mark.parametrize("way", ["call", "method", "by block"])
def test_a_module_keeps_less_and_frees_it_all(card, way):
    model, x = blocks(2, card), data()
    eager = kept(model, x)[0]
    if way == "call":
        model = torch.compile(model)
        assert "_orig_mod.0.up.weight" in model.state_dict()
    for part in {"call": [], "method": [model], "by block": model}[way]:
        part.compile()
    before = torch.cuda.memory_allocated()
    size, y = kept(model, x)
    y.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    model.zero_grad()
    x.grad = y = None
    assert (torch.cuda.memory_allocated(), card.doubts) == (before, {})
    assert 0.8 * eager < size < 1.1 * eager


@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointing_keeps_only_the_input(card, is_inside):
    (block,), x = blocks(1, card), data()
    if is_inside:
        run = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False))
    else:
        block.compile()
        run = lambda x: checkpoint(block, x, use_reentrant=False)  # noqa: E731
    size, y = kept(run, x)
    y.sum().backward()
    assert (size, card.doubts) == (SIZE, {})
    assert block.up.weight.grad is not None


def test_selective_checkpointing_keeps_what_its_policy_names(card):
    (block,), x = blocks(1, card), data()
    products = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )

    def run(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=products)

    size, y = kept(torch.compile(run), x)
    y.sum().backward()
    assert (size, card.doubts) == (SIZE + 2 * SIZE, {})  # the output, and the first product
    assert block.up.weight.grad is not None


def heads(length):
    shape = (1, 8, length, 64)
    return [torch.randn(shape, device="cuda", dtype=torch.half).requires_grad_() for _ in "qkv"]


@pytest.mark.parametrize("length", [2048, 32768])
def test_flex_attention_costs_the_blocks_that_its_mask_leaves(use, length):
    card, (q, k, v) = use("a100-40gb"), heads(length)
    documents = torch.arange(length, device="cuda") // (length // 4)

    def flops(allowed):
        mask = allowed and torch.compile(create_block_mask)(allowed, None, None, length, length)
        card.sequence.clear()
        torch.compile(flex_attention)(q, k, v, block_mask=mask).sum().backward()
        calls = [card.operators[index] for index in card.sequence]
        fused = [call for call in calls if "attention" in call.name]
        return sum(kernels_of(call, Setting(card.gpu, {}))[0].flops for call in fused)

    whole = flops(None)
    assert flops(lambda b, h, q, k: q >= k) == pytest.approx(whole / 2, rel=0.1)
    assert flops(lambda b, h, q, k: documents[q] == documents[k]) == pytest.approx(whole / 4, 0.1)
    assert torch.cuda.max_memory_allocated() < 14 * q.nbytes
    assert (k.grad.shape, card.doubts) == (k.shape, {})


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_stores_its_scores_unless_it_is_compiled():
    torch.compile(chain)
    assert peak(flex_attention, *heads(2048)) > 8 * 2048**2 * 4


def test_the_memory_budget_is_honoured(card):
    model, x = blocks(2, card), data()
    full = kept(torch.compile(model), x)[0]
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert kept(torch.compile(model), x)[0] < 0.5 * full
    with torch._functorch.config.patch(activation_memory_budget=0.9):
        assert kept(torch.compile(model), x)[0] > 0.5 * full


def test_repeated_blocks_are_analysed_once(card, asked, monkeypatch):
    monkeypatch.setattr(pieces, "LONG", 0)
    model, x = blocks(12, card), data()
    two = kept(torch.compile(model[:2]), x)[0]
    asked.clear()
    size, y = kept(torch.compile(model), x)
    assert sum(c.operator == "aten::gelu" for trace in asked for c in trace.calls) <= 6
    assert size == pytest.approx(6 * two, rel=0.05)
    handed_on = []
    model[-1].up.weight.register_hook(lambda gradient: handed_on.append(len(card.sequence)))
    y.sum().backward()
    assert len(card.sequence) - handed_on[0] < 5  # one graph gives all its gradients at its end


def test_a_compiled_optimizer_needs_no_temporaries(card):
    weights = [torch.zeros(ROWS, WIDTH, device="cuda", requires_grad=True) for _ in range(16)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW(weights)
    optimizer.step()
    assert peak(optimizer.step) >= 16 * SIZE
    assert peak(torch.compile(optimizer.step)) < SIZE
    assert (int(optimizer.state[weights[0]]["step"]), card.doubts) == (3, {})


def test_a_failing_compiler_gives_the_eager_run_and_says_so(card, monkeypatch):
    monkeypatch.setattr(analyst, "_START", "raise SystemExit")
    monkeypatch.setattr(regions, "analyst", analyst.Analyst())
    (block,), x = blocks(1, card), data(777)

    def step(x):
        return chain(checkpoint(block, x, use_reentrant=False))

    size, y = kept(torch.compile(step), x)
    assert size == kept(step, x)[0]
    y.sum().backward()
    (warning,) = card.warnings
    assert block.up.weight.grad is not None
    assert warning.startswith("Compiled step was simulated eagerly")
    assert "either direction" in warning


def test_another_backend_is_named(card):
    torch.compile(chain, backend="aot_eager")(data())
    assert "aot_eager" in next(iter(card.doubts))


def test_an_error_leaves_torch_as_it_was():
    with pytest.raises(RuntimeError, match="broadcast"):
        torch.compile(lambda x: chain(x) + x[:3])(data())
    assert kept(chain, data(grad=False))[0] == SIZE
    assert torch.is_autocast_cache_enabled()


def host_seconds(card, function):
    card.sequence.clear()
    function()
    return Lanes(card.operators, card.gpu, {}).repeat(card.sequence).host_seconds


def test_reduce_overhead_keeps_a_pool_and_launches_once(card):
    model, x = blocks(2, card), data()
    plain, graphed = (torch.compile(model, mode=mode) for mode in ("default", "reduce-overhead"))
    assert host_seconds(card, lambda: graphed(x)) < host_seconds(card, lambda: plain(x)) / 4
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 10 * SIZE


def test_a_cuda_graph_holds_its_pool_until_it_dies(card):
    x, graph = torch.ones(8 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        x.copy_(chain(x))
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (32 * MIB, 96 * MIB)
    assert peak(graph.replay) == 0
    assert host_seconds(card, graph.replay) < host_seconds(card, lambda: chain(x)) / 3
    assert torch.cuda.memory_reserved() == 160 * MIB  # eager code cannot borrow from the pool
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 32 * MIB


def test_graphed_callables_train(card):
    (block,) = blocks(1, card)
    graphed = torch.cuda.make_graphed_callables(block, (data(),))
    graphed(data()).sum().backward()
    assert block.up.weight.grad is not None
