"""Times Mask R-CNN at three batch sizes, and works out for itself what fits in 25 minutes.

    trainprobe fit --gpu t4 --show-output examples/mask_rcnn_budget.py

Under --gpu its times are predictions, and so is the budget that it derives from them.
"""

import math
import statistics
import time

import torch
from mask_rcnn import CLASSES, SIDE, sample
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

BATCH_SIZES, DATASET_SIZES, STEPS = (2, 4, 8), (100, 250, 500, 1000), 10
BUDGET_SECONDS = 25 * 60


class Rectangles(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(objects=4)


def step_seconds(model, optimizer, loader):
    """The median, which leaves out the warm-up."""
    batches, times = iter(loader), []
    for _ in range(STEPS):
        began = time.perf_counter()
        batch = next(batches)
        images = [image.cuda() for image, _ in batch]
        targets = [{key: value.cuda() for key, value in target.items()} for _, target in batch]
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main():
    model = maskrcnn_resnet50_fpn_v2(num_classes=CLASSES, min_size=SIDE, max_size=SIDE).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for size in BATCH_SIZES:
        loader = DataLoader(Rectangles(STEPS * size), size, collate_fn=list)
        step = step_seconds(model, optimizer, loader)
        for samples in DATASET_SIZES:
            epochs = math.floor(BUDGET_SECONDS / (step * math.ceil(samples / size)))
            print(f"{samples} samples, batch {size}: {step * 1e3:.0f} ms a step, {epochs} epochs")


if __name__ == "__main__":
    main()
