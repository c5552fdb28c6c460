"""Mask R-CNN with a small backbone and small heads."""

import argparse

import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import AnchorGenerator

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_args().seed)

backbone = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU())
backbone.out_channels = 16
model = MaskRCNN(
    backbone,
    min_size=64,
    max_size=64,
    rpn_anchor_generator=AnchorGenerator(((16, 32),), ((0.5, 1.0, 2.0),)),
    box_head=TwoMLPHead(16 * 7 * 7, 32),
    box_predictor=FastRCNNPredictor(32, 2),
    mask_head=MaskRCNNHeads(16, (16,), 1),
    mask_predictor=MaskRCNNPredictor(16, 16, 2),
    box_batch_size_per_image=16,
    box_detections_per_img=5,
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
masks[:, 8:40, 16:48] = 1
target = {"boxes": torch.tensor([[16.0, 8, 48, 40]]), "labels": torch.tensor([1]), "masks": masks}
for _ in range(5):
    optimizer.zero_grad()
    images = [torch.rand(3, 64, 64) + masks for _ in range(2)]
    sum(model(images, [target, target]).values()).backward()
    optimizer.step()
