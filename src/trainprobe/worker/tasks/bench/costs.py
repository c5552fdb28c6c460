"""What one call takes in memory and in arithmetic, from passes that are not timed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from trainprobe.worker.devices.base import Device
from trainprobe.worker.devices.tracking import TensorTracker
from trainprobe.worker.jobs.training import State
from trainprobe.worker.tasks.bench.workload import Workload


def peak_bytes(workload: Workload, state: State, device: Device) -> int | None:
    """Weights, inputs and optimizer state, and the most that a call adds to them."""
    workload.model.zero_grad()
    tracker = TensorTracker(device.kind)
    for tensor in workload.resident():
        tracker.note(tensor)
    if device.kind not in ("cpu", "mps"):  # the allocator also holds other modes' workspaces
        before = device.read().allocated
        resident = tracker.live
        workload.run(state)
        return resident + device.read().peak_allocated - before
    if state.model is not workload.model:
        return None  # compiled kernels allocate out of the tracker's sight
    with tracker:
        workload.run(state)
    return tracker.take_peak()


def count_flops(model: nn.Module, run: Callable[[], Any]) -> float | None:
    """Of matrix products, convolutions and attention. None where the count would fall short."""
    if any(isinstance(layer, nn.RNNBase | torch.jit.ScriptModule) for layer in model.modules()):
        return None
    aten = torch.ops.aten
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
        aten._scaled_dot_product_attention_math_for_mps: _attention,
    }
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # whole layers in one uncounted operator
    try:
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            run()
    except Exception:  # the counter's hooks do not suit every model, and the times matter more
        return None
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return counter.get_total_flops() or None


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(gradient: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """The scores again, then a gradient for each factor of the two products."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])
