import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def kernel(card):
    x = torch.ones(1, 2, 128, 64, dtype=torch.float16, device="cuda")
    start = len(card.sequence)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    names = " ".join(card.operators[index].name for index in card.sequence[start:])
    return next((name for name in ("cudnn", "flash", "efficient") if name in names), "math")


@pytest.mark.parametrize(
    ("name", "usual"), [("h100", "cudnn"), ("l4", "flash"), ("mi300x", "flash")]
)
def test_a_priority_holds_until_its_block_ends(use, name, usual):
    card = use(name)
    assert kernel(card) == usual
    for first in ("EFFICIENT_ATTENTION", "FLASH_ATTENTION", "MATH"):
        with sdpa_kernel([getattr(SDPBackend, first), SDPBackend.CUDNN_ATTENTION], True):
            assert kernel(card) == first.partition("_")[0].lower()
    assert kernel(card) == usual


def test_an_old_cudnn_does_not_go_first(use, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    assert kernel(use("h200")) == "flash"
