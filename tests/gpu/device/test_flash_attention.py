import flash_attn
import flash_attn_interface
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention


def heads(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


@pytest.mark.parametrize("package", [flash_attn, flash_attn_interface])
def test_only_the_output_and_its_sums_are_kept(use, package):
    use("h100")
    q, k = heads(2, 4096, 8, 64), heads(2, 4096, 2, 64)
    before = torch.cuda.memory_allocated()
    out = package.flash_attn_func(q, k, k, causal=True)
    assert torch.cuda.memory_allocated() - before == q.nbytes + 4 * 2 * 8 * 4096 + 512
    out.sum().backward()
    assert k.grad.shape == k.shape


def test_packed_values_and_gradients_are_those_of_each_sequence(use):
    use("a10", values="real")
    q, k, v = heads(12, 4, 12), heads(12, 2, 12), heads(12, 2, 12)
    starts = torch.tensor([0, 5, 12], dtype=torch.int32, device="cuda")
    out = flash_attn.flash_attn_varlen_func(q, k, v, starts, starts, 7, 7, causal=True)
    parts = zip(*(t.float().transpose(0, 1).split([5, 7], 1) for t in (q, k, v)), strict=True)
    plain = [scaled_dot_product_attention(*p, is_causal=True, enable_gqa=True) for p in parts]
    expected = torch.cat(plain, 1).transpose(0, 1)
    gradients = [torch.autograd.grad(t.float().square().sum(), k)[0] for t in (out, expected)]
    torch.testing.assert_close(out.float().cpu(), expected.cpu(), atol=0.03, rtol=0.03)
    torch.testing.assert_close(*(g.cpu() for g in gradients), atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "dtype", "width", "complaint"),
    [
        ("t4", torch.float16, 64, "Ampere GPUs or newer"),
        ("a10", torch.float32, 64, "fp16 and bf16"),
        ("a10", torch.float16, 512, "at most 256"),
    ],
)
def test_refusals(use, name, dtype, width, complaint):
    use(name)
    with pytest.raises(RuntimeError, match=complaint):
        flash_attn.flash_attn_qkvpacked_func(heads(1, 8, 3, 2, width, dtype=dtype))
