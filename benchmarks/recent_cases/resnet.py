"""ResNet-50 under DDP, as mvsjober/ml-benchmarks runs it. The argument is JSON."""

import json
import os
import sys
from types import SimpleNamespace

import torch
import torchvision

case = SimpleNamespace(**json.loads(sys.argv[1]))
with torch.device("cuda"):
    model = torchvision.models.resnet50()
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
scaler = torch.amp.GradScaler(enabled=case.fp16)
images = torch.zeros(case.batch, 3, case.length, case.length)
labels = torch.zeros(case.batch, dtype=torch.long)
for _ in range(4):  # the source never clears the gradients
    inputs, targets = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
    with torch.autocast("cuda", enabled=case.fp16):
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
