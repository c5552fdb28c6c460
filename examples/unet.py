"""Train a small U-Net to find a bright disc in noise. docs/walkthrough.md follows this script."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Discs(Dataset):
    def __init__(self, seeds, size):
        self.seeds, self.size = seeds, size

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(self.seeds[index])
        x, y = torch.rand(2, generator=random)
        axis = torch.linspace(0, 1, self.size)
        mask = ((axis - x) ** 2 + (axis[:, None] - y) ** 2 < 0.05).float()[None]
        return mask + torch.rand(mask.shape, generator=random), mask


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = block(1, 32), block(32, 64), block(96, 32)
        self.head = nn.Conv2d(32, 1, 1)

    def forward(self, images):
        fine = self.down(images)
        coarse = F.interpolate(self.middle(F.max_pool2d(fine, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=512, help="the images' side, in pixels")
    parser.add_argument("--resume", help="a checkpoint to go on from")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = DataLoader(Discs(range(960), args.size), args.batch_size, shuffle=True)
    validation = DataLoader(Discs(range(960, 1056), args.size), args.batch_size)
    model = UNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    first = 0
    if args.resume:
        state = torch.load(args.resume)
        model.load_state_dict(state["model"])
        first = state["epoch"] + 1  # the optimizer is forgotten on purpose, for `check` to find

    for epoch in range(first, args.epochs):
        torch.manual_seed(epoch)  # a resumed run then shuffles as an unbroken one would
        model.train()
        for images, masks in training:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(model(images.to(device)), masks.to(device))
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            right = [
                ((model(images.to(device)) > 0) == masks.to(device)).float().mean()
                for images, masks in validation
            ]
        print(f"epoch {epoch}: {torch.stack(right).mean():.1%} of pixels are right")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, "last.pt")


if __name__ == "__main__":
    main()
