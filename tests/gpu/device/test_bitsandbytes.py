import pytest
import torch

from trainprobe.gpu.device import values

bnb = pytest.importorskip("bitsandbytes")

N = 2048


def four_bit(width=N, nested=True):
    return bnb.nn.Linear4bit(width, width, False, torch.float16, nested, "nf4").cuda()


def peak_of(function):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("nested", "scales"), [(False, 4), (True, 1)])
def test_a_weight_takes_four_bits_and_its_scales(nested, scales):
    layer = four_bit(nested=nested)
    assert torch.cuda.memory_allocated() == pytest.approx(N * N * (0.5 + scales / 64), rel=0.005)
    assert not values.is_exact(layer.weight.data)


def test_many_rows_dequantise_the_weight_and_one_row_does_not():
    layer, rows = four_bit(), torch.ones(2048, N, dtype=torch.float16, device="cuda")
    layer(rows)  # cuBLAS takes its workspace
    assert peak_of(lambda: layer(rows)) == pytest.approx(2 * 2 * N * N, rel=0.05)
    assert peak_of(lambda: layer(rows[:1])) < N * N / 100


def test_eight_bit_layers_multiply_integers(card, called):
    layer = bnb.nn.Linear8bitLt(N, N, False, has_fp16_weights=False, threshold=6.0).cuda()
    assert torch.cuda.memory_allocated() == pytest.approx(N * N, rel=0.005)
    rows = torch.ones(64, N, dtype=torch.float16, device="cuda", requires_grad=True)
    layer(rows).sum().backward()
    assert "cigemmlt_32" in called() and not card.guesses


@pytest.mark.parametrize(("name", "each"), [("AdamW8bit", 2), ("AdamW", 8), ("PagedAdamW8bit", 0)])
def test_optimizer_state(card, name, each):
    weight = torch.nn.Parameter(torch.zeros(N, N, device="cuda"))
    weight.grad = torch.ones_like(weight)
    optimizer = getattr(bnb.optim, name)([weight])
    assert peak_of(optimizer.step) / (N * N) == pytest.approx(each, abs=0.04)
    assert not values.is_exact(weight)
    assert any("paged" in text for text in card.assumptions) == (each == 0)


def test_real_values(use):
    use(values="real")
    layer, rows = bnb.nn.Linear4bit(64, 64, False, torch.float32, True, "nf4"), torch.randn(9, 64)
    exact = rows @ layer.weight.data.t()
    error = layer.cuda()(rows.cuda()).cpu() - exact
    assert 0 < error.norm() < 0.15 * exact.norm()
    weight = torch.nn.Parameter(torch.zeros(4096, device="cuda"))
    weight.grad = torch.ones_like(weight)
    bnb.optim.AdamW8bit([weight], lr=0.5).step()
    assert weight.mean().item() == pytest.approx(-0.5, rel=0.01)
