"""Train ResNet-50 on synthetic images, validate every epoch and keep the best weights."""

import argparse

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50


class SyntheticImages(Dataset):
    """A few random images, reused with a fixed label each."""

    def __init__(self, size):
        self.size = size
        self.images = torch.randn(16, 3, 224, 224)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        label = index % len(self.images)
        return self.images[label], label


def train(model, loader, optimizer):
    model.train()
    for images, labels in loader:
        images, labels = images.cuda(), labels.cuda()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def validate(model, loader):
    model.eval()
    total = 0.0
    for images, labels in loader:
        total += F.cross_entropy(model(images.cuda()), labels.cuda(), reduction="sum").item()
    return total / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    training = DataLoader(SyntheticImages(10_000), args.batch_size, shuffle=True, drop_last=True)
    validation = DataLoader(SyntheticImages(1_000), args.batch_size)
    model = resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    best = float("inf")
    for epoch in range(args.epochs):
        train(model, training, optimizer)
        loss = validate(model, validation)
        print(f"epoch {epoch}: validation loss {loss:.3f}")
        if loss < best:
            best = loss
            torch.save(model.state_dict(), "best.pt")


if __name__ == "__main__":
    main()
