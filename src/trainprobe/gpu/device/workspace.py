"""cuDNN's convolution workspace: an estimate from the buffers that its kernels are known to need.

cuDNN keeps the real sizes private. The tensor-core rules were chosen against fp32 training on
Ampere cards; those for 16-bit floats and for older cards are reasoned, and unmeasured. FFT
kernels are left out.
"""

import math

import torch

from trainprobe.gpu.catalogue.measurements import workspace_share
from trainprobe.gpu.device.card import card
from trainprobe.gpu.operators.convolutions import Convolution
from trainprobe.units import round_up

_SMALLEST = 1 << 20  # the step after this is a kernel that needs none
_IMAGE_CHANNELS = 4  # up to here, a direct kernel beats tensor cores
_WINOGRAD_CHANNELS = 128  # from here, the transforms are worth a pass of their own
_TENSOR_CORES_SINCE = {"float16": (7, 0), "bfloat16": (8, 0), "float32": (8, 0)}
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_SEARCH = (
    "With cudnn.benchmark, the first call of each convolution borrows free memory to time its "
    "kernels and then empties the cache. That brief peak cannot fail, and is left out."
)


def borrow(layer: Convolution) -> None:
    """Take the workspace and give it back. It shrinks until it fits, and then stays that small.

    As in torch, a request that fails has first made the allocator release its cache.
    """
    cudnn = torch.backends.cudnn
    if card.kind != "cuda" or not cudnn.enabled:
        return
    key = (layer, _has_tensor_cores(layer.dtype))
    is_new = key not in card.workspaces
    size = _first_size(*key) if is_new else card.workspaces[key]
    if is_new and cudnn.benchmark:
        card.assume(_SEARCH)
        card.ledger.allocator.empty_cache()
    while size:
        if held := card.ledger.take_if_free(size, card.thread.stream):
            card.ledger.give_back(held)
            break
        size = size // 2 if size > _SMALLEST else 0
    card.workspaces[key] = size
    if is_new:
        card.estimate(max(size, _SMALLEST), "the size of cuDNN's convolution workspace")


def _first_size(layer: Convolution, tensor_cores: bool) -> int:
    """On a calibrated card, a plain layer takes after the most similar one that was measured."""
    precision = _PRECISIONS.get(layer.dtype, "tf32" if tensor_cores else "fp32")
    is_plain = not layer.strided and layer.weight[1] == layer.input[1] > _IMAGE_CHANNELS
    if is_plain and card.gpu.workspaces:
        kind = layer.computes, precision, layer.channels_last
        if (share := workspace_share(card.gpu, *kind, layer.weight)) is not None:
            return round(share * sum(map(math.prod, (layer.input, layer.output, layer.weight))))
    return preferred_size(layer, tensor_cores)


def preferred_size(layer: Convolution, tensor_cores: bool) -> int:
    """Tensor-core kernels work channels-last and the others channels-first.

    A kernel writes its result in either layout, but what it reads has to be transposed first.
    """
    x, y, weight = (_padded(shape, layer) for shape in (layer.input, layer.output, layer.weight))
    transposed = {"output": x + weight, "input": y + weight, "weight": x + y + 2 * weight}
    if layer.input[1] <= _IMAGE_CHANNELS:
        return 0
    if not tensor_cores:
        return (x + y + weight) * layer.channels_last + _winograd(layer, x + y, weight)
    if layer.channels_last:
        return 2 * weight if layer.computes == "weight" else 0  # partial sums
    if _is_pointwise(layer) and layer.itemsize == 4:
        # A matrix product for each sample, in place. Their weight gradients are then added up.
        partial_sums = min(layer.input[0] * weight, transposed["weight"])
        return partial_sums if layer.computes == "weight" else 0
    return transposed[layer.computes]


def _winograd(layer: Convolution, images: int, weight: int) -> int:
    """F(4x4, 3x3) turns each 4x4 tile, and each 3x3 filter, into 6x6 numbers."""
    if layer.weight[2:] != (3, 3) or layer.strided or layer.weight[1] != layer.input[1]:
        return 0
    staged = layer.computes == "weight" or min(layer.weight[:2]) >= _WINOGRAD_CHANNELS
    return images * 36 // 16 * staged + weight * 36 // 9


def _is_pointwise(layer: Convolution) -> bool:
    return math.prod(layer.weight[1:]) == layer.input[1] and not layer.strided


def _padded(shape: tuple[int, ...], layer: Convolution) -> int:
    """Bytes, with each pixel's channels rounded up to a 16-byte load."""
    return shape[0] * round_up(shape[1] * layer.itemsize, 16) * math.prod(shape[2:])


def _has_tensor_cores(dtype: str) -> bool:
    since = _TENSOR_CORES_SINCE.get(dtype)
    if since is None or card.gpu.capability < since:
        return False
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return dtype != "float32" or convolutions.fp32_precision == "tf32"
