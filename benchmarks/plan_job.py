"""A small real job for plan_accuracy.py: augmentation, validation and a checkpoint each epoch."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Stripes(Dataset):
    """Noisy pictures, labelled by how many stripes they have."""

    def __init__(self, size):
        self.labels = torch.randint(10, (size,))
        waves = torch.sin(torch.linspace(0, torch.pi, 32) * (self.labels[:, None] + 1))
        self.images = waves[:, None, None, :] + torch.randn(size, 3, 32, 32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        padded = F.pad(self.images[index], (4, 4, 4, 4), mode="reflect")
        return padded[:, top : top + 32, left : left + 32], self.labels[index]


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()


MODELS = {
    "cnn": lambda: (*block(3, 64), *block(64, 128), nn.Flatten(), nn.Linear(128 * 8 * 8, 10)),
    "mlp": lambda: (nn.Flatten(), nn.Linear(3 * 32 * 32, 64), nn.ReLU(), nn.Linear(64, 10)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="cnn")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    training = DataLoader(Stripes(4000), 32, shuffle=True, num_workers=args.workers)
    validation = DataLoader(Stripes(2000), 32, num_workers=args.workers)
    model = nn.Sequential(*MODELS[args.model]())
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(args.epochs):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        right = 0
        with torch.no_grad():
            for images, labels in validation:
                right += (model(images).argmax(1) == labels).sum().item()
        print(f"epoch {epoch}: {right / len(validation.dataset):.1%}")
        torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")


if __name__ == "__main__":
    main()
