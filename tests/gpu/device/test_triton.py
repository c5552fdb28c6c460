import pytest
import torch

from trainprobe.gpu.device import values

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def put(where, what, mask):
    tl.store(where, what, mask=mask)


@triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], key=["n"])
@triton.heuristics({"EVEN": lambda a: a["n"] % a["BLOCK"] == 0})
@triton.jit
def pick(source, indices, target, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    chosen = tl.load(indices + places, mask=places < n, other=0)
    pointers = target + chosen
    put(pointers, 2 * tl.load(source + chosen), places < n)


@triton.jit
def multiply(a, b, c, n, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    rows, columns = tl.program_id(0) * BLOCK + span, tl.program_id(1) * BLOCK + span
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, n, BLOCK):
        left = tl.load(a + rows[:, None] * n + k + span[None, :])
        total += tl.dot(left, tl.load(b + (k + span[:, None]) * n + columns[None, :]))
    tl.store(c + rows[:, None] * n + columns[None, :], total)


def picked(dtype=torch.float32):
    source, indices = torch.arange(100, dtype=dtype).cuda(), torch.arange(0, 100, 2).cuda()
    target = torch.zeros_like(source)
    pick[lambda meta: (triton.cdiv(50, meta["BLOCK"]),)](source, indices, target, 50)
    return source, indices, target


def test_a_launch_is_one_operator_that_guesses_only_what_it_stores(card, called):
    assert list(map(values.is_exact, picked())) == [True, True, False]
    assert called().count("pick") == 1
    assert any("Triton" in text and "estimate" in text for text in card.assumptions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_values(use, dtype):
    use(values="real")
    assert picked(dtype)[2].tolist() == [0 if i % 2 else 2 * i for i in range(100)]


def test_products_are_counted(card):
    a, b, c = (torch.empty(512, 512, dtype=torch.float16, device="cuda") for _ in range(3))
    multiply[(8, 8)](a, b, c, 512, 64)
    assert card.operators[card.sequence[-1]].arguments["flops"] == 2 * 512**3


def test_a_cpu_tensor_is_rejected():
    with pytest.raises(ValueError, match="cpu tensor"):
        multiply[(1, 1)](*torch.empty(3, 64, 64), 64, 64)
