"""The virtual GPU chooses kernels, dtypes and errors as CUDA does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainprobe.gpu.device import limits

MIB = 1 << 20


def cuda(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


@pytest.mark.parametrize(
    ("gpu", "dtype", "options", "kernel"),
    [
        ("t4", torch.float16, {}, "efficient"),
        ("t4", torch.bfloat16, {}, None),
        ("t4", torch.float32, {}, "efficient"),
        ("a100-40gb", torch.bfloat16, {}, "flash"),
        ("a100-40gb", torch.bfloat16, {"mask": True}, "efficient"),
        ("a100-40gb", torch.float64, {}, None),
        ("h100", torch.bfloat16, {}, "cudnn"),
        ("h100", torch.bfloat16, {"dropout_p": 0.1}, "flash"),
    ],
)
def test_attention_backend(gpu, dtype, options, kernel, use, called):
    card = use(gpu)
    q = cuda(2, 4, 512, 64, dtype=dtype, requires_grad=True)
    mask = cuda(512, 512) > 0 if options.get("mask") else None
    F.scaled_dot_product_attention(q, q, q, mask, options.get("dropout_p", 0.0)).sum().backward()
    fused = [name for name in called() if "attention" in name]
    forward = f"_scaled_dot_product_{kernel}_attention"
    assert fused == ([forward, f"{forward}_backward"] if kernel else [])
    assert bool(card.warnings) == (kernel is None)
    assert q.grad.shape == q.shape


def test_autocast_policies():
    x, layer = cuda(8, 16), nn.Linear(16, 16).cuda()
    with torch.autocast("cuda"):
        half = layer(x)
        assert torch.is_autocast_enabled("cuda")
        assert half.dtype == half.relu().dtype == half.softmax(1, torch.half).dtype == torch.half
        wide = [F.layer_norm(half, [16]), half.softmax(1), half.sum(), half.pow(2), half.norm()]
        wide += [torch.addcmul(half, x, half), F.interpolate(half[None], scale_factor=2)]
        assert {tensor.dtype for tensor in wide} == {torch.float32}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(half.sigmoid(), half)
    assert layer(x).dtype == torch.float32


def test_weights_are_cast_once_in_a_region_and_freed_after():
    layer, x = nn.Linear(1024, 1024, bias=False).cuda(), cuda(1, 1024, dtype=torch.half)
    with torch.no_grad():
        x @ x.T  # takes cuBLAS's workspace
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda"):
            layer(x), layer(x)
            assert torch.cuda.memory_allocated() - before == 2 * MIB
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(("dtype", "extra"), [(torch.float16, 4), (torch.bfloat16, 8)])
def test_only_fp16_softmax_widens_in_the_kernel(dtype, extra):
    x = cuda(MIB, dtype=dtype)
    x.softmax(0, torch.float32)
    assert torch.cuda.max_memory_allocated() == (2 + extra) * MIB


def test_dropout_keeps_one_byte_for_each_element():
    x = cuda(MIB, requires_grad=True)
    y = F.dropout(x, 0.1)
    assert torch.cuda.memory_allocated() == x.nbytes + y.nbytes + MIB


@pytest.mark.parametrize(("options", "copies"), [({}, 5), ({"fused": True}, 4)])
def test_adam_peak(options, copies):
    weights = [cuda(4 * MIB, requires_grad=True) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    torch.optim.Adam(weights, **options).step()
    assert torch.cuda.max_memory_allocated() == pytest.approx(copies * 64 * MIB, abs=8192)


@pytest.mark.parametrize(("gpu", "each"), [("t4", 8_519_680), ("h100", 32 * MIB)])
def test_training_holds_two_cublas_workspaces(gpu, each, use):
    use(gpu)
    x = cuda(8, 8, requires_grad=True)
    (x @ x).sum().backward()
    del x
    assert torch.cuda.memory_allocated() == 2 * each


def test_a_channels_last_weight_makes_the_output_so():
    layer = nn.Conv2d(3, 8, 3).cuda().to(memory_format=torch.channels_last)
    assert layer(cuda(2, 3, 8, 8)).relu().is_contiguous(memory_format=torch.channels_last)


def test_lstm_keeps_a_reserve_only_for_backward(card):
    layer, x = nn.LSTM(256, 256, 2).cuda(), cuda(100, 32, 256)
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        kept = layer(x)
    inference = torch.cuda.memory_allocated() - before
    kept = layer(x)
    assert torch.cuda.memory_allocated() - before > inference + 2 * 4 * kept[0].nbytes
    assert any("reserve" in text for text in card.assumptions)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cuda(3) + torch.ones(3), "same device"),
        (lambda: torch.ones(3)[torch.zeros(1, dtype=torch.long).cuda()], "same device"),
        (lambda: nn.Conv2d(3, 4, 1)(cuda(1, 3, 4, 4)), "same device"),
        (lambda: cuda(2, 3) @ cuda(4, 5), "reduction dim|cannot be multiplied"),
        (lambda: cuda(2, 2) @ cuda(2, 2).half(), "same dtype"),
        (lambda: nn.Conv2d(3, 4, 1).cuda()(cuda(1, 2, 4, 4)), "to have 3 channels"),
    ],
)
def test_mistakes_raise_as_on_cuda(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake()


def test_oom_reaches_the_program_and_frees_what_it_held(use):
    use(memory=1 << 30)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"^CUDA out of memory"):
        cuda(128 * MIB).exp()
    assert cuda(128 * MIB).nbytes == 512 * MIB


@pytest.mark.parametrize("place", ["kernel", "hook", "recomputation", "reentrant"])
def test_oom_in_backward_reaches_the_program(place, use):
    use(memory=1 << 30)
    x, ballast = cuda(8 * MIB, requires_grad=True), []

    def block(t):
        return t.repeat(8).sin().sum()

    if place == "hook":
        x.register_hook(lambda grad: grad.repeat(100))
    wrapped = place in ("recomputation", "reentrant")
    loss = checkpoint(block, x, use_reentrant=place == "reentrant") if wrapped else block(x)
    if place != "hook":
        torch.cuda.empty_cache()
        ballast.append(cuda(torch.cuda.mem_get_info()[0] // 4 - 8 * MIB))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        loss.backward()


def test_an_operator_with_a_fake_kernel_just_works():
    @torch.library.custom_op("tests::widen", mutates_args=(), device_types="cuda")
    def widen(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("this would launch a real kernel")

    widen.register_fake(lambda x: x.new_empty(2 * len(x)))
    kept = widen(cuda(MIB))
    assert torch.cuda.memory_allocated() == kept.nbytes == 8 * MIB


def test_an_operator_without_one_is_named():
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("mystery(Tensor x) -> Tensor")
    library.impl("mystery", lambda x: x, "CUDA")
    with pytest.raises(NotImplementedError) as raised:
        torch.ops.tests.mystery(cuda(4))
    assert "tests::mystery" in limits.obstacle(raised.value)


def test_out_arguments_are_resized():
    out = torch.empty(0, device="cuda")
    torch.add(torch.ones(3, device="cuda"), 1, out=out)
    assert out.tolist() == [2, 2, 2]
    assert out.resize_(5)[:3].tolist() == [2, 2, 2]


def test_a_changed_default_dtype_is_followed():
    counts = torch.ones(2, dtype=torch.long, device="cuda")
    assert (counts / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (counts / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
