"""Native CUDA code gives `unknown` and its name, however the program copes with its absence."""

import importlib.util

import pytest

TRAIN = """
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        fused(model(torch.ones(4, 8, device="cuda"))).sum().backward()
        optimizer.step()
"""
PACKAGES = ["bitsandbytes", "flash_attn", "deepspeed"]
STAND_IN = """
    import torch
    torch.ones(1, device="cuda") + 1  # trying the device while being imported is no use of it
    def fused(x):
        return x * 2
"""


def assert_unknown(fit, name):
    assert fit.verdict == "unknown" and name in fit.reason and "--device" in fit.reason, fit.reason


@pytest.mark.parametrize("name", PACKAGES)
def test_not_installed(probe, script, name):
    if importlib.util.find_spec(name):
        pytest.skip(f"{name} is installed")
    assert_unknown(probe(script(f"import torch\nfrom {name} import fused\n", TRAIN)).fit, name)


@pytest.mark.parametrize("name", PACKAGES)
def test_installed_with_a_fallback(probe, script, name):
    script(STAND_IN, name=f"{name}.py")
    assert_unknown(probe(script(f"import torch\nfrom {name} import fused\n", TRAIN)).fit, name)


def test_imported_and_never_used(probe, script):
    script(STAND_IN, name="bitsandbytes.py")
    fit = probe(script("import torch, bitsandbytes\nfused = torch.relu\n", TRAIN)).fit
    assert fit.verdict == "fits"


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("flags", "name"),
    [("--optim adamw_bnb_8bit", "bitsandbytes"), ("--attention flash_attention_2", "flash_attn")],
)
def test_asked_for_through_transformers(probe, flags, name):
    assert_unknown(probe(f"hf_language_model.py {flags}").fit, name)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_a_triton_kernel_whose_failure_is_caught(probe, script):
    kernel = """
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=[])
        @triton.jit
        def double(pointer):
            tl.store(pointer, tl.load(pointer) * 2)

        def fused(x):
            try:
                double[(1,)](x)
                return x
            except Exception:
                return x * 2
    """
    assert_unknown(probe(script(kernel, TRAIN)).fit, "the Triton kernel double")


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
