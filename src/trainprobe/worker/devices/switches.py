"""The switches in torch.backends that decide which kernels a GPU runs."""

import torch


def backend_switches() -> dict[str, bool]:
    """As they stand now, whether they were set through allow_tf32 or through fp32_precision."""
    backends = torch.backends
    return {
        "matmul_tf32": backends.cuda.matmul.fp32_precision == "tf32",
        "cudnn_tf32": backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "cudnn_benchmark": bool(backends.cudnn.benchmark),
    }
