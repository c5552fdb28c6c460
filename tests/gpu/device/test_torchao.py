import pytest
import torch

from trainprobe.gpu.timing.predict import predict

N = 4096


def fp8_product():
    rows, one = torch.empty(N, N, dtype=torch.float8_e4m3fn, device="cuda"), torch.ones(()).cuda()
    return torch._scaled_mm(rows, rows.t(), one, one, out_dtype=torch.bfloat16)


def plain_product(dtype, multiply):
    rows = torch.empty(N, N, dtype=dtype, device="cuda")
    return multiply(rows, rows.t())


def test_fp8_needs_ada_or_later(use):
    use("a100-40gb")
    with pytest.raises(RuntimeError, match="compute capability"):
        fp8_product()


def test_on_a_geforce_card_int8_is_faster_than_fp8_and_that_than_fp16(use):
    card = use("rtx4090")
    seconds = []
    for run in (
        lambda: plain_product(torch.int8, torch._int_mm),
        fp8_product,
        lambda: plain_product(torch.float16, torch.mm),
    ):
        run()
        seconds.append(predict(card.operators, card.sequence[-1:], card.gpu, {}).seconds)
    assert seconds[0] < 0.8 * seconds[1] < 0.8 * 0.7 * seconds[2]


def test_float8_training(use, called):
    float8 = pytest.importorskip("torchao.float8")
    use("h100")
    model = torch.nn.Sequential(torch.nn.Linear(N, N, False, "cuda", torch.bfloat16))
    float8.convert_to_float8_training(model)
    rows = torch.ones(64, N, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    model(rows).sum().backward()
    assert sum(name.startswith("_scaled_mm") for name in called()) == 3


def test_nf4(card):
    nf4 = pytest.importorskip("torchao.quantization")
    weight = nf4.to_nf4(torch.randn(N, N, dtype=torch.bfloat16, device="cuda"))
    assert torch.cuda.memory_allocated() == pytest.approx(N * N * (0.5 + 1 / 64), rel=0.02)
    rows = torch.ones(64, N, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    torch.nn.functional.linear(rows, weight).sum().backward()
    assert rows.grad.shape == rows.shape


def test_its_8_bit_optimizer_is_compiled_through_its_state(card, called):
    optim = pytest.importorskip("torchao.optim")
    weight = torch.nn.Parameter(torch.ones(N, 256, device="cuda"))
    weight.grad, optimizer = torch.ones_like(weight), optim.AdamW8bit([weight])
    optimizer.step()
    card.sequence.clear()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert not card.doubts and set(called()) == {"fused"} and len(called()) < 10
    assert torch.cuda.max_memory_allocated() < torch.cuda.memory_allocated() + 4 * weight.nbytes
