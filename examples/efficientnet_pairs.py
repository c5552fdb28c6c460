"""Score pairs of 480 x 480 images with one shared EfficientNetV2-M, printing memory by phase."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import efficientnet_v2_m


class PairScorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = efficientnet_v2_m()
        self.encoder.classifier = nn.Identity()
        self.head = nn.Sequential(nn.Linear(2 * 1280, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, first, second):
        return self.head(torch.cat([self.encoder(first), self.encoder(second)], dim=1))


def report(phase):
    print(
        f"{phase:<15}"
        f" allocated {torch.cuda.memory_allocated() / 2**30:5.2f} GiB,"
        f" reserved {torch.cuda.memory_reserved() / 2**30:5.2f} GiB,"
        f" peak {torch.cuda.max_memory_allocated() / 2**30:5.2f} GiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    model = PairScorer().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    report("model loaded")

    for _ in range(args.steps):
        first = torch.randn(args.batch_size, 3, 480, 480, device="cuda")
        second = torch.randn(args.batch_size, 3, 480, 480, device="cuda")
        scores = torch.rand(args.batch_size, 1, device="cuda")
        report("inputs")
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = F.mse_loss(model(first, second), scores)
        report("forward")
        loss.backward()
        report("backward")
        optimizer.step()
        report("optimizer step")


if __name__ == "__main__":
    main()
