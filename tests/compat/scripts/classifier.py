"""An ordinary training script, with flags for the ways in which such scripts differ."""

import argparse

import torch
from data import Images, small_cnn
from torch.utils.data import DataLoader


def train(epochs, batch_size, workers=0, start=None, compile=False):
    model = small_cnn().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    forward = torch.compile(model, mode="max-autotune") if compile else model
    loading = {"num_workers": workers, "pin_memory": True, "multiprocessing_context": start}
    loading["persistent_workers"] = start == "spawn"
    training = DataLoader(Images(1_000_000), batch_size, **loading)
    validation = DataLoader(Images(50_000), batch_size, pin_memory=True)
    for epoch in range(epochs):
        model.train()
        for images, labels in training:
            logits = forward(images.cuda(non_blocking=True))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True)).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum((forward(x.cuda()).argmax(1).cpu() == y).sum() for x, y in validation)
        torch.save({"epoch": epoch, "right": right, "model": model.state_dict()}, "last.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--start", choices=["fork", "spawn"])
    parser.add_argument("--compile", action="store_true")
    train(**vars(parser.parse_args()))
