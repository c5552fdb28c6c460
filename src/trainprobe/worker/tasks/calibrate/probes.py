"""Runs for real the operators that gpu/timing/probes.py describes."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainprobe.gpu.timing.probes import DTYPES, HEAD_SIZE
from trainprobe.records.gpu import Workspace

_LAYERS = 64  # in the chain that shows what launching costs
_BLOCKS = 7


def time_probe(
    probe: str, precision: str, shape: tuple[int, ...], device: str, seconds: float,
    synchronize: Callable[[], None],
) -> float:  # fmt: skip
    """The median of blocks that take about `seconds` in all, after a warm-up half as long."""
    call = _call(probe, shape, {"device": device, "dtype": getattr(torch, DTYPES[precision])})

    def block(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return max((time.perf_counter() - start) / count, 1e-9)

    block(1)
    count = 1
    # The warm-up also lets a card that is short of power settle to the clock that it can hold.
    while (each := block(count)) * count < seconds / 4:
        count *= 2
    count = max(round(seconds / _BLOCKS / each), 1)
    operators = 2 * _LAYERS if probe == "launch" else 1
    return statistics.median(block(count) for _ in range(_BLOCKS)) / operators


def _call(probe: str, shape: tuple[int, ...], options: dict[str, Any]) -> Callable[[], Any]:
    def tensor(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, **options)  # zeros would draw less power, and run faster

    if probe == "matmul":
        left, right = tensor(*shape[:2]), tensor(*shape[1:])
        return lambda: left @ right
    if probe == "convolution":
        batch, channels, side, window = shape
        x, weight = tensor(batch, channels, side, side), tensor(channels, channels, window, window)
        return lambda: functional.conv2d(x, weight, padding=window // 2)
    if probe == "attention":
        query, key, value = (tensor(*shape, HEAD_SIZE) for _ in range(3))
        return lambda: functional.scaled_dot_product_attention(query, key, value)
    if probe == "upload":
        source = torch.ones(shape)
        return lambda: source.to(options["device"], copy=True)
    x, y = tensor(*shape), tensor(*shape)
    if probe == "launch":  # through modules and autograd, as a model's operators go
        chain, x = nn.Sequential(*(nn.ReLU() for _ in range(_LAYERS))), x.requires_grad_()
        return lambda: chain(x).backward(y)
    return lambda: x + y


def measure_workspaces(
    precision: str, channels_last: bool, shape: tuple[int, ...]
) -> list[Workspace]:
    """What each pass of a convolution takes from CUDA's allocator, beyond its result."""
    batch, channels, side, window = shape
    layout = torch.channels_last if channels_last else torch.contiguous_format
    dtype = getattr(torch, DTYPES[precision])
    x, weight = (
        torch.empty(sizes, dtype=dtype, device="cuda", memory_format=layout).normal_()
        for sizes in ((batch, channels, side, side), (channels, channels, window, window))
    )
    geometry = [1, 1], [window // 2] * 2, [1, 1], False, [0, 0], 1

    def backward(*wanted: bool) -> Any:
        return torch.ops.aten.convolution_backward(x, x, weight, None, *geometry, [*wanted, False])

    passes = {
        "output": lambda: torch.convolution(x, weight, None, *geometry),
        "input": lambda: backward(True, False),
        "weight": lambda: backward(False, True),
    }
    return [
        Workspace(name, precision, channels_last, shape, _borrowed(call))
        for name, call in passes.items()
    ]


def _borrowed(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    result = call()
    borrowed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result  # only now, so that it counts on both sides
    return borrowed
