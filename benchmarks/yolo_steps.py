"""A few steps of YOLOv8-m with its own loss, on crowded random images. Needs ultralytics."""

import os
import sys

import torch
import torchvision  # noqa: F401 - ultralytics imports it too

os.environ["YOLO_OFFLINE"] = "true"

from ultralytics import YOLO
from ultralytics.cfg import get_cfg

OBJECTS = 30  # per image
size = int(sys.argv[1])

model = YOLO("yolov8m.yaml").model.cuda().train()
model.args = get_cfg()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for _ in range(3):
    count = size * OBJECTS
    batch = {
        "img": torch.rand(size, 3, 640, 640, device="cuda"),
        "batch_idx": torch.arange(size).repeat_interleave(OBJECTS).float().cuda(),
        "cls": torch.randint(80, (count, 1)).float().cuda(),
        "bboxes": (0.2 + 0.2 * torch.rand(count, 4)).cuda(),
    }
    optimizer.zero_grad()
    with torch.autocast("cuda"):
        loss, _ = model(batch)
    loss.sum().backward()
    optimizer.step()
