"""Make synthetic images, then train Mask R-CNN on a fresh draw of them in each epoch."""

import argparse
import random

import numpy as np
import torch
from make_data import make_sample
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2
from torchvision.ops import masks_to_boxes


class Draw(Dataset):
    def __init__(self, files, size):
        self.files, self.size = files, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with np.load(random.choice(self.files)) as sample:
            image, masks = torch.from_numpy(sample["image"]), torch.from_numpy(sample["masks"])
        labels = torch.ones(len(masks), dtype=torch.int64)
        target = {"boxes": masks_to_boxes(masks), "labels": labels, "masks": masks}
        return image.permute(2, 0, 1) / 255, target


def collate(samples):
    return tuple(zip(*samples, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synthetic", type=int, default=2, help="images to make")
    parser.add_argument("--samples", type=int, default=1000, help="drawn in each epoch")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    files = [make_sample(index) for index in range(args.synthetic)]
    loader = DataLoader(
        Draw(files, args.samples), args.batch_size, num_workers=2, collate_fn=collate
    )
    model = maskrcnn_resnet50_fpn_v2(num_classes=2, min_size=512).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    for epoch in range(args.epochs):
        for images, targets in loader:
            images = [image.cuda() for image in images]
            targets = [{key: value.cuda() for key, value in t.items()} for t in targets]
            optimizer.zero_grad()
            loss = sum(model(images, targets).values())
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
        torch.save(model.state_dict(), "mask_rcnn.pt")


if __name__ == "__main__":
    main()
