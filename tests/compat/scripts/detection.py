import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign


class Scenes(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        corners = torch.rand(1 + index % 4, 2) * 30
        boxes = torch.cat([corners, corners + 24], 1)
        labels = torch.ones(len(boxes), dtype=torch.int64)
        return torch.rand(3, 64, 64), {"boxes": boxes, "labels": labels}


backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 2, 2))
backbone.out_channels = 8
model = FasterRCNN(
    backbone,
    num_classes=3,
    min_size=64,
    rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
    box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    box_batch_size_per_image=32,
).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
train, valid = (
    DataLoader(Scenes(), 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    for _ in range(2)
)

for epoch in range(26):
    model.train()
    for images, targets in train:
        targets = [{name: value.cuda() for name, value in each.items()} for each in targets]
        loss = sum(model([image.cuda() for image in images], targets).values())
        if not torch.isfinite(loss):
            raise SystemExit(f"The loss is {loss}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    found = []
    with torch.inference_mode():
        for images, _ in valid:
            found += [each["boxes"].cpu() for each in model([image.cuda() for image in images])]
    torch.save(model.state_dict(), f"model_{epoch}.pt")
