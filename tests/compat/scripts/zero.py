"""DeepSpeed's ZeRO on a stack of linear layers: zero.py STAGE [offload] [WIDTH]."""

import sys

import deepspeed
import torch

stage, offload = int(sys.argv[1]), "offload" in sys.argv
width = int(sys.argv[-1]) if len(sys.argv) > 2 and sys.argv[-1].isdecimal() else 2048
zero = {"stage": stage, "reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16}
if offload:
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
if offload and stage == 3:
    zero["offload_param"] = {"device": "cpu", "pin_memory": True}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "gradient_clipping": 1.0,
    "zero_optimization": zero,
}
model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(8)))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for _ in range(4):
    rows = torch.randn(2, width, device=engine.device, dtype=torch.bfloat16)
    engine.backward(engine(rows).float().square().mean())
    engine.step()
