"""Lets Inductor believe that the card, its driver and Triton are there."""

import contextlib
import importlib
import sys
from typing import Any

import torch

from trainprobe.gpu.device import attention, backend, cuda_api
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import NARROW
from trainprobe.gpu.libraries.stand_ins import flash_operator
from trainprobe.gpu.nested import leaves
from trainprobe.records.gpu import Gpu

# Flops for each element moved, above which a padded copy of an operand pays for itself.
_WORTH_PADDING = 100


def install(gpu: Gpu) -> None:
    sys.modules["triton"] = None  # type: ignore[assignment]  # so that every build decides alike
    interface = _module("_dynamo.device_interface").CudaInterface  # before torch is patched
    card.reset(gpu, gpu.memory_bytes, capped=False, real=False)
    backend.register("cuda")
    cuda_api.install()
    flash_operator.operator()
    for name, function in cuda_api.all_functions().items():
        if name in vars(interface):
            setattr(interface, name, staticmethod(function))
    torch.autograd.set_multithreading_enabled(False)
    _module("_subclasses.fake_tensor").init_gpu_context = lambda device: None
    _module("_inductor.compile_fx")
    _module("_inductor.scheduler").has_triton = lambda: True
    _module("_inductor.fx_passes.pad_mm").should_pad = _should_pad
    _match_patterns_on_no_device()
    _match_attention_as_on_the_card()


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def _should_pad(match: Any, left: Any, right: Any, op: Any, input: Any = None) -> bool:
    """Inductor times both forms. Padding wins where it lets a large product use tensor cores."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    moved = rows * inner + inner * columns + rows * columns
    strides = (*left.stride()[-2:], *right.stride()[-2:], columns)
    is_tf32 = left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        (is_tf32 or left.dtype in NARROW)
        and any(stride > 1 and stride * left.dtype.itemsize % 16 for stride in strides)
        and rows * inner * columns > _WORTH_PADDING * moved
    )


def _match_patterns_on_no_device() -> None:
    lowering = _module("_inductor.lowering")
    is_unsupported = lowering.unsupported_input_tensor
    lowering.unsupported_input_tensor = lambda t, *rest, **options: (
        t.is_complex() if t.is_meta else is_unsupported(t, *rest, **options)
    )


def _match_attention_as_on_the_card() -> None:
    """Attention written by hand is fused while the graph is on no device, but by CUDA's rules."""
    patterns = _module("_inductor.fx_passes.fuse_attention")
    make_check = patterns._sfdp_extra_check
    patterns._sfdp_params_check = _on_card(patterns._sfdp_params_check)
    patterns._sfdp_extra_check = lambda *args, **kwargs: _on_card(make_check(*args, **kwargs))
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    torch.ops.aten.scaled_dot_product_attention.default.py_impl(composite)(attention.attend)


def _on_card(check: Any) -> Any:
    def check_on_card(match: Any) -> bool:
        found = [getattr(node, "meta", {}).get("val") for node in match.kwargs.values()]
        with contextlib.ExitStack() as stack:
            for tensor in leaves(torch.Tensor, found):
                stack.callback(setattr, tensor, "fake_device", tensor.fake_device)
                tensor.fake_device = card.device
            return check(match)

    return check_on_card
