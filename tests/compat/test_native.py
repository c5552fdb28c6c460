"""Native CUDA code with no stand-in gives `unknown` and its name."""

import importlib.util

import pytest

TRAIN = """
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        fused(model(torch.ones(4, 8, device="cuda"))).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from xformers import fused", "xformers"),
        ("from flash_attn.layers.rotary import fused", "flash_attn.layers"),
        ("from flash_attn import flash_attn_with_kvcache as fused", "flash_attn_with_kvcache"),
    ],
)
def test_what_has_no_stand_in(probe, script, source, name):
    if importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip(f"{name} is installed")
    fit = probe(script(f"import torch\n{source}\n", TRAIN)).fit
    assert fit.verdict == "unknown" and name in fit.reason and "--device" in fit.reason, fit.reason


@pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="flash-attn is installed")
def test_a_program_that_can_do_without_flash_attention_does(probe, script):
    search = """
        import importlib.util, torch
        assert importlib.util.find_spec("flash_attn") is None
        try:
            from flash_attn import flash_attn_func as fused
        except ImportError:
            fused = torch.relu
    """
    assert probe(script(search, TRAIN)).fit.verdict == "fits"


def test_an_operator_with_a_fake_kernel_just_works(probe, script):
    operator = """
        import torch

        @torch.library.custom_op("mine::fused", mutates_args=(), device_types="cuda")
        def fused(x: torch.Tensor) -> torch.Tensor:
            raise SystemExit("the real kernel ran")

        fused.register_fake(lambda x: torch.empty_like(x))
        fused.register_autograd(lambda context, gradient: gradient)
    """
    assert probe(script(operator, TRAIN)).fit.verdict == "fits"
