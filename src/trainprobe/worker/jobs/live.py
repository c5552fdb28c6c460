"""A Job for a module that lives in the caller's process."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import nn

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.worker.jobs.batches import Noise
from trainprobe.worker.jobs.vision import OBJECTS, detection_target


def job_from_module(
    module: nn.Module,
    input_shape: Sequence[int],
    *,
    tokens: int | None = None,
    detects: bool = False,
) -> Job:
    """A Job that trains a snapshot of `module` on random inputs.

    `input_shape` is one sample's. Inputs are floats, or integers below `tokens`. The module,
    the random state and the memory of the module's device are left as they were. A module that
    `detects` is called as torchvision's detectors are, with lists of images and of targets.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"Expected an nn.Module or a Job, not a {type(module).__name__}.")
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
    if not shape or not all(isinstance(side, int) and side > 0 for side in shape):
        raise UsageError(
            f"The input shape is one sample's, such as (3, 224, 224), not {input_shape!r}."
        )
    snapshot = _snapshot(module)
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
    return Job(
        model=lambda: cloudpickle.loads(snapshot),
        batch=_scenes(module, shape) if detects else lambda n: Noise((n, *shape), tokens, dtype),
    )


def _scenes(detector: nn.Module, shape: tuple[int, ...]) -> Callable[[int], Any]:
    if len(shape) != 3:
        raise UsageError(f"A detector's input is an image, such as (3, 800, 800), not {shape}.")
    masks, keypoints = (
        any(getattr(part, head, None) is not None for part in detector.modules())
        for head in ("mask_head", "keypoint_head")
    )

    def batch(n: int, objects: int = OBJECTS) -> Any:
        targets = [detection_target(shape, 2, objects, masks, keypoints) for _ in range(n)]
        return [Noise(shape) for _ in range(n)], targets

    return batch


def _snapshot(module: nn.Module) -> bytes:
    stream = io.BytesIO()
    try:
        _HostPickler(stream).dump(module)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise UsageError(
            f"{type(module).__name__} cannot be sent to a worker: {error}. "
            "Pass a Job whose model() builds it instead."
        ) from None
    return stream.getvalue()


class _HostPickler(cloudpickle.Pickler):
    """Stores each tensor as its CPU copy, without gradients. Pickle's memo keeps tied weights."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor) or nn.parameter.is_lazy(obj):
            return super().reducer_override(obj)
        if obj.device.type == "cpu" and obj.is_leaf:
            return super().reducer_override(obj)
        host = host_copy(obj.detach())
        if isinstance(obj, nn.Parameter):
            return nn.Parameter, (host, obj.requires_grad)
        return torch.Tensor.detach, (host,)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on the CPU, at no cost to the memory of its own device."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or not tensor.numel():
        return tensor.cpu()
    # Copying a strided view would first pack it on its device. Copy the span that it covers.
    sizes, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return tensor.as_strided((span,), (1,)).cpu().as_strided(sizes, strides)
