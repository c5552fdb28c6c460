"""Two CPU ranks, of which rank 1 goes wrong after its second step."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    if step == 1 and dist.get_rank() == 1:
        if sys.argv[1] == "raise":
            raise ValueError("a bad sample")
        if sys.argv[1] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)
