"""Three steps of ResNet-50 at batch 32: as a CUDA script, or with `memtracker` on fake tensors."""

import sys
import time

import torch
import torch._dynamo
from torchvision.models import resnet50


def train(device, watch=lambda model, optimizer: None):
    model = resnet50().cuda() if device == "cuda" else resnet50()
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    tracker = watch(model, optimizer)
    for _ in range(3):
        images = torch.randn(32, 3, 224, 224, device=device)
        labels = torch.randint(1000, (32,), device=device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if tracker:
            tracker.reset_mod_stats()
    return tracker


def with_memtracker():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    def watch(model, optimizer):
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        return tracker.__enter__()

    began = time.perf_counter()
    with FakeTensorMode():
        tracker = train("cpu", watch)
        tracker.__exit__(None, None, None)
    peak = max(sizes["Total"] for sizes in tracker.get_tracker_snapshot("peak").values())
    print(time.perf_counter() - began, peak)


if __name__ == "__main__":
    with_memtracker() if "memtracker" in sys.argv else train("cuda")
