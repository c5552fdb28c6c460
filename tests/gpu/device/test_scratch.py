"""Memory that kernels take for themselves."""

import itertools

import pytest
import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F

from trainprobe.gpu.device.tensors import Layout
from trainprobe.gpu.operators.layouts import is_channels_last

MIB = 1 << 20
LAST = torch.channels_last


def cuda(*shape, dtype=torch.float32, **options):
    return torch.empty(shape, dtype=dtype, device="cuda", **options)


def borrowed(card, action):
    """The MiB of each buffer of 1 MiB or more that `action`'s kernels took and gave back."""
    before = len(card.ledger.allocations)
    action()
    taken = [a for a in card.ledger.allocations[before:] if a.role == "workspace" and a.died]
    return [a.requested // MIB for a in taken if a.requested >= MIB]


def train_convolution(channels=64, size=3, groups=1, **options):
    """With 64 channels of fp32, the input is 32 MiB and the output 64."""
    x = cuda(32, channels, 64, 64, requires_grad=True, **options)
    weight = cuda(128, channels // groups, size, size, requires_grad=True, **options)
    y = F.conv2d(x, weight, padding=size // 2, groups=groups)
    y.backward(torch.empty_like(y))


@pytest.mark.parametrize(
    ("gpu", "options", "sizes"),
    [
        ("a100-40gb", {}, [32, 64, 96]),  # the input, the output's gradient, both
        ("a100-40gb", {"memory_format": LAST}, []),
        ("a100-40gb", {"size": 1}, [1]),
        ("a100-40gb", {"groups": 64}, []),
        ("a100-40gb", {"channels": 3}, []),
        ("t4", {"dtype": torch.float16}, [16, 32, 48]),
        ("t4", {}, [1, 1, 217]),  # Winograd
    ],
)
def test_convolution_workspace(gpu, options, sizes, use):
    assert borrowed(use(gpu), lambda: train_convolution(**options)) == sizes


def test_workspace_follows_the_switches_at_each_call(use, monkeypatch):
    card = use("a100-40gb")
    train_convolution()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert borrowed(card, train_convolution) == [1, 1, 217]
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert borrowed(card, train_convolution) == []


def test_workspace_is_disclosed_and_shrinks_before_it_fails(use):
    card = use("a100-40gb", memory=(524 + 250) * MIB)
    assert borrowed(card, train_convolution) == [32, 32, 48]
    failures = card.ledger.allocator.ooms
    assert borrowed(card, train_convolution) == [32, 32, 48]
    assert card.ledger.allocator.ooms == failures  # the smaller plan was remembered
    assert card.estimated_bytes // MIB == 48
    assert any("convolution workspace" in text for text in card.assumptions)


def test_the_benchmark_search_empties_the_cache_once_and_sets_no_peak(use, monkeypatch):
    card = use("a100-40gb")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for searches in (True, False):
        before = len(card.ledger.segments)
        assert borrowed(card, train_convolution) == [32, 64, 96]
        assert any(change.size < 0 for change in card.ledger.segments[before:]) == searches
    assert any("cudnn.benchmark" in text for text in card.assumptions)


@pytest.mark.parametrize(("gpu", "size"), [("h100", 132), ("t4", 32)])
def test_a_bias_gradient_needs_a_buffer_that_depends_on_the_card(gpu, size, use):
    card, x = use(gpu), cuda(65536, 1024)
    assert borrowed(card, lambda: x.sum(0)) == [size]
    assert borrowed(card, lambda: (x.sum(1), x.sum())) == []


@pytest.mark.parametrize(
    ("action", "sizes"),
    [
        (lambda: cuda(MIB, dtype=torch.bool).sum(), [8]),
        (lambda: cuda(MIB, dtype=torch.bfloat16).sum(dtype=torch.float32), []),
        (lambda: cuda(MIB, dtype=torch.bool).cumsum(0), [8]),
        (lambda: cuda(MIB).sort(), [8, 12]),
        (lambda: cuda(1024, 1024).sort(), []),
        (lambda: cuda(128, 8192).sort(), [8, 12]),
        (lambda: cuda(128, 8192).topk(5), []),
        (lambda: F.mse_loss(cuda(MIB), cuda(MIB)), [4]),
        (lambda: F.max_pool2d(cuda(1, 1, 1024, 2048)[..., ::2], 2), [4]),
        (
            lambda: cuda(9).index_put_([cuda(MIB, dtype=torch.long)], cuda(MIB), accumulate=True),
            [8, 8, 8, 8, 16],
        ),
    ],
)
def test_other_kernels(action, sizes, card):
    assert borrowed(card, action) == sizes


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (4, 5000)])
def test_the_rules_take_every_form_of_a_call(shape):
    x, host = cuda(*shape), torch.zeros(shape)
    forms = [
        lambda t, out: torch.sum(t, 0, out=out()),
        lambda t, out: torch.mean(t, -1, keepdim=True, out=out()),
        lambda t, out: torch.cumsum(t, -1, out=out()),
        lambda t, out: torch.sort(t, out=(out(), out().long()))[0],
        lambda t, out: torch.max(t, -1, out=(out(), out().long()))[0],
        lambda t, out: torch.max(t, t),
        lambda t, out: torch.topk(t, 1)[0],
        lambda t, out: torch.var_mean(t, -1, correction=0)[0] if t.numel() else t,
        lambda t, out: torch.linalg.vector_norm(t, dim=0),
        lambda t, out: t[None].index_put([t[None] > 0], t.new_ones(()), accumulate=True),
    ]
    for form in forms:
        assert form(x, lambda: cuda(0)).shape == form(host, lambda: torch.empty(0)).shape


def test_group_norm_gives_a_contiguous_result():
    x = cuda(2, 8, 4, 4, memory_format=LAST, requires_grad=True)
    y = F.group_norm(x, 2, cuda(8, requires_grad=True), cuda(8, requires_grad=True))
    y.sum().backward()
    assert y.is_contiguous() and x.grad.shape == x.shape


def test_channels_last_is_recognised_as_torch_does():
    for shape in itertools.product((1, 4), repeat=4):
        for order in itertools.permutations(range(4)):
            x = torch.empty(shape).permute(order)[:, :2]
            assert is_channels_last(Layout.of(x).spec()) == (suggest_memory_format(x) == LAST)


@pytest.mark.parametrize(("turned", "dims", "buffers"), [(0, [0], 1), (0, [0, 1], 2), (1, [0], 2)])
def test_roll_takes_one_dimension_at_a_time(turned, dims, buffers, card):
    x = cuda(1024, 1024).transpose(0, turned)
    x.roll([1] * len(dims), dims)
    assert [a.requested // MIB for a in card.ledger.allocations[1:]] == [4] * buffers
