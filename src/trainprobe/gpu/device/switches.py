"""The switches in torch.backends that decide which kernels a GPU runs."""

import torch


def backend_switches() -> dict[str, bool]:
    """As they stand now, whether they were set through allow_tf32 or through fp32_precision."""
    precision = torch._C._get_fp32_precision_getter  # asked several times in every step
    return {
        "matmul_tf32": precision("cuda", "matmul") == "tf32",
        "cudnn_tf32": precision("cuda", "conv") == "tf32",
        "cudnn_benchmark": torch._C._get_cudnn_benchmark(),
    }
