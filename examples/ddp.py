"""DistributedDataParallel, written for torchrun.

trainprobe fit --gpu t4 --nproc 4 examples/ddp.py
trainprobe fit --device cpu --nproc 2 examples/ddp.py --width 512
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

layers = [nn.Linear(64, args.width)]
for _ in range(6):
    layers += [nn.ReLU(), nn.Linear(args.width, args.width)]
model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(args.width, 10)).to(device)
model = nn.parallel.DistributedDataParallel(model, device_ids=[device] if on_gpu else None)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)

torch.manual_seed(0)
data = TensorDataset(torch.randn(16384, 64), torch.randint(10, (16384,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, args.batch_size, sampler=sampler)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
    total = loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {total.item() / dist.get_world_size():.3f}")
        torch.save(model.module.state_dict(), "last.pt")
dist.destroy_process_group()
