"""Rules on the virtual GPU, and whose fault it is when they fail."""

import re
from pathlib import Path

import pytest
import torch

from trainprobe.errors import Bug
from trainprobe.gpu.device import host
from trainprobe.gpu.operators import layouts
from trainprobe.gpu.operators.registry import register

LIBRARY = torch.library.Library("example", "FRAGMENT")
PAGE = Path(__file__).parents[3] / "docs" / "operators.md"
BROKEN = layouts.count  # a function of ours that fails on a rule's arguments


def test_the_documented_rules_work():
    LIBRARY.define("int8_linear(Tensor x, Tensor weight) -> Tensor")
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
        exec(code.replace("aten::", "example::"), {})
    x = torch.ones(2, 3, device="cuda")
    assert torch.ops.example.int8_linear(x, x.to(torch.int8)).tolist() == [[3, 3], [3, 3]]


def test_an_fp8_product_takes_numbers_as_scales(use):
    use("h100")
    x, one = torch.zeros(64, 32, device="cuda").to(torch.float8_e4m3fn), torch.ones(()).cuda()
    assert torch._scaled_mm(x, x.T, one, one, out_dtype=torch.bfloat16).shape == (64, 64)


def test_a_failing_shape_rule_is_our_bug():
    LIBRARY.define("bad_shape(Tensor x) -> Tensor")
    register("example::bad_shape", shape=BROKEN)
    with pytest.raises(Bug, match="example::bad_shape") as caught:
        torch.ops.example.bad_shape(torch.ones(2, device="cuda"))
    assert isinstance(caught.value.__cause__, AttributeError)


def test_a_failing_values_rule_is_not_a_guess():
    LIBRARY.define("bad_values(Tensor x) -> Tensor")
    register("example::bad_values", shape=lambda a: a["x"].clone(), values=BROKEN)
    result = torch.ops.example.bad_values(torch.ones(2, device="cuda"))
    with pytest.raises(Bug, match="example::bad_values"):
        result.tolist()


def test_a_failure_around_the_kernel_is_not_a_guess(monkeypatch):
    monkeypatch.setattr(host, "collect", BROKEN)
    with pytest.raises(Bug):
        torch.arange(3, device="cuda").tolist()


def test_values_that_torch_rejects_become_a_guess():
    x = torch.ones(3, device="cuda")
    assert len(x[torch.tensor([7], device="cuda")].tolist()) == 1
