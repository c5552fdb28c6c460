"""Train Mask R-CNN on 256 x 256 synthetic images with boxes and masks."""

import argparse

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

SIDE = 256
CLASSES = 2  # with the background


def sample(objects):
    """An image with bright rectangles, and their boxes and masks."""
    image = 0.5 * torch.rand(3, SIDE, SIDE)
    corners = torch.randint(SIDE // 2, (objects, 2))
    boxes = torch.cat([corners, corners + torch.randint(24, SIDE // 2, (objects, 2))], dim=1)
    masks = torch.zeros(objects, SIDE, SIDE, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    target = {
        "boxes": boxes.float(),
        "labels": torch.randint(1, CLASSES, (objects,)),
        "masks": masks,
    }
    return image + 0.5 * masks.amax(dim=0), target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--objects", type=int, default=4, help="per image")
    parser.add_argument("--min-size", type=int, default=800, help="the model resizes to this")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn_v2(num_classes=CLASSES, min_size=args.min_size).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    for step in range(args.steps):
        samples = [sample(args.objects) for _ in range(args.batch_size)]
        images = [image.cuda() for image, _ in samples]
        targets = [{key: value.cuda() for key, value in target.items()} for _, target in samples]
        optimizer.zero_grad()
        loss = sum(model(images, targets).values())
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
