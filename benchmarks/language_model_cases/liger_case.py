"""One layer's forward and backward passes, as Liger-Kernel measured them. Gradients are kept."""

import json
import re
import sys

import torch
from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss
from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from liger_kernel.transformers.swiglu import LigerSwiGLUMLP
from torch import nn
from transformers.models.llama import modeling_llama as llama

row = json.loads(sys.argv[1])
name, is_fused = row["model"].split()[0], "[liger]" in row["model"]
sizes = json.loads(re.search(r"\{.*\}", row["settings"])[0])
size = int(row["seq_or_size"].partition("=")[2])


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


class HeadAndLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(sizes["H"], sizes["V"], False) for _ in range(2))

    def forward(self, x, y):
        if is_fused:
            return LigerFusedLinearCrossEntropyLoss()(self.heads[0].weight, x, y)
        return nn.functional.cross_entropy(self.heads[0](x), y)


upstream, labels = None, ()
if name == "cross_entropy":
    layer = LigerCrossEntropyLoss() if is_fused else nn.CrossEntropyLoss()
    x = rows(sizes["B"] * sizes["T"], size, dtype=torch.float32)
    labels = (torch.randint(size, (len(x),), device="cuda"),)
elif name == "fused_linear_cross_entropy":
    layer, x = HeadAndLoss().bfloat16().cuda(), rows(size, sizes["H"])
    labels = (torch.randint(sizes["V"], (size,), device="cuda"),)
elif name == "rms_norm":
    layer = (LigerRMSNorm if is_fused else llama.LlamaRMSNorm)(size, sizes["eps"]).cuda()
    x = rows(sizes["M"], size)
    upstream = torch.randn_like(x)
else:
    widths = {key: sizes[key] for key in ("hidden_size", "intermediate_size")}
    layer = (LigerSwiGLUMLP if is_fused else llama.LlamaMLP)(llama.LlamaConfig(**widths))
    layer, x = layer.bfloat16().cuda(), rows(sizes["B"], size, sizes["hidden_size"])


def full():
    y = layer(x, *labels)
    if name == "swiglu":
        y.backward(torch.randn_like(y), retain_graph=True)
    else:
        y.backward(upstream, retain_graph=name == "rms_norm")


for _ in range(4):
    full()
