"""Where the fit of the time model starts, and how far each constant may stray without evidence.

These are model-estimated. A constant that no measurement touches keeps its value from here.
"""

from trainprobe.gpu.timing.rates import ARCHITECTURES

# For each kind: times the peak for flops, instructions for each element, times the peak for bytes.
_KINDS = {
    "matrix_product": {
        (1.0, 30, 1.0): "plain plain_batched tensor tensor_batched",
        (1.0, 8, 1.5): "unaligned",
        (1.8, 30, 1.5): "emulated",
        (1.0, 1, 1.1): "vector",
    },
    "convolution": {
        (1.15, 10, 1.0): "plain pointwise_forward pointwise_data spatial_forward spatial_data",
        (1.3, 10, 1.1): "plain_backward pointwise_weight spatial_weight narrow grouped",
        (1.7, 15, 1.3): "stem stem_backward strided_data narrow_backward grouped_backward",
        (1.1, 10, 1.3): "winograd_fused winograd_staged",
    },
    "wide_grouped_convolution": {(2.5, 60, 1.3): "backward"},
    "depthwise_convolution": {
        (1.0, 2, 1.3): "last planar last_wide",
        (1.0, 4, 1.5): "last_backward planar_backward last_wide_backward",
        (1.0, 8, 1.3): "native native_backward",
    },
    "layout_conversion": {(1.0, 10, 1.0): "spatial padding", (1.0, 5, 0.6): "pointwise"},
    "attention": {
        (1.15, 6, 1.0): "flash cudnn",
        (1.4, 10, 1.5): "flash_backward cudnn_backward efficient",
        (2.2, 45, 2.0): "efficient_backward",
        (4.0, 15, 1.0): "fp32",
        (5.5, 25, 2.0): "fp32_backward",
    },
    "recurrent": {(1.1, 30, 1.0): "whole", (1.5, 40, 1.0): "steps"},
    "normalisation": {
        (1.0, 10, 1.0): "frozen_planar frozen_last layer group",
        (1.0, 20, 1.0): "batch_planar batch_last layer_backward",
        (1.0, 30, 1.0): "batch_planar_backward batch_last_backward",
    },
    "softmax": {(1.0, 25, 1.0): "short backward", (1.0, 40, 1.4): "long"},
    "elementwise": {
        (1.0, 3, 1.0): "dense",
        (1.0, 15, 1.0): "costly",
        (1.0, 35, 1.0): "broadcast converting",
        (1.0, 60, 1.6): "transposing",
    },
    "copy": {
        (1.0, 3, 1.0): "dense",
        (1.0, 30, 1.0): "strided converting joining",
        (1.0, 60, 1.6): "transposing",
    },
    "reduction": {(1.0, 10, 1.05): "inner outer"},
    "pooling": {(1.0, 15, 1.1): "forward", (1.0, 120, 1.2): "backward"},
    "indexing": {(1.0, 50, 1.3): "gather scatter"},
    "sorting": {(1.0, 50, 1.3): "radix"},
    "optimizer": {(1.0, 1, 1.05): "foreach"},
    "other": {(1.0, 100, 2.0): "operator"},
}
# Each with its value, and the standard deviation of its logarithm.
_SHARED = {
    "device.start": (2.5e-6, 0.15),
    "device.throttled": (1.2, 0.15),
    "device.throttled_plain": (1.6, 0.15),
    "device.throttled_tensor": (1.6, 0.15),
    "device.throttled_memory": (1.12, 0.15),
    "device.half_rate": (0.8, 0.1),
    "device.untuned": (1.07, 0.03),
    "host.operator": (12e-6, 0.15),
    "host.older_machine": (6e-6, 0.25),
    "host.library": (14e-6, 0.15),
    "host.convolution": (25e-6, 0.15),
    "host.launch": (4e-6, 0.1),
    "host.listed_tensor": (0.7e-6, 0.1),
}
_FOR_EACH_ARCHITECTURE = {
    "plain": (1.15, 0.15),
    "tensor": (1.15, 0.12),
    "convolution": (1.0, 0.05),
    "elements": (1.0, 0.15),
    "memory": (1.12, 0.06),
}


def priors() -> dict[str, tuple[float, float]]:
    found = dict(_SHARED)
    for architecture in ARCHITECTURES:
        found |= {f"{architecture.name}.{k}": v for k, v in _FOR_EACH_ARCHITECTURE.items()}
        if architecture.name in ("ampere_rtx", "ada", "blackwell_rtx"):
            found[f"{architecture.name}.plain"] = 1.4, 0.15  # half of their fp32 units are shared
    for family, groups in _KINDS.items():
        for (flops, elements, moved), variants in groups.items():
            for kind in (f"{family}.{variant}" for variant in variants.split()):
                found[f"{kind}.flops"] = flops, 0.25
                found[f"{kind}.elements"] = elements, 0.6
                found[f"{kind}.bytes"] = moved, 0.25
    return found
