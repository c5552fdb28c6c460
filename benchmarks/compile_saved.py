"""The bytes that compiled models save for backward: simulated, and for real on the CPU.

    python benchmarks/compile_saved.py

The models use only operators that both devices choose alike. The real side needs a C++ compiler.
"""

import subprocess
import sys

import torch
from torch import nn
from torch.nn import functional

TARGET = 0.02
WIDTH = 128


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(x * x.square().mean(-1, keepdim=True).rsqrt()).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.tokens, self.channels = nn.Linear(64, 64), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + functional.gelu(self.tokens(self.norm(x).mT)).mT
        return x + functional.gelu(self.channels(self.norm(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        return x + (query @ key.mT).tanh().softmax(-1) @ value


def perceptron():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Tanh())


def convolutions():
    return nn.Sequential(nn.Conv1d(64, 64, 3, padding=1), nn.BatchNorm1d(64), nn.SiLU())


def saved_bytes(block, device):
    """Apart from the weights and the input, which exist anyway."""
    model = nn.Sequential(block(), block()).to(device)
    x = torch.randn(32, 64, WIDTH, device=device)
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = torch.compile(model)(x)
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *model.parameters())}
    assert result.requires_grad
    return sum(size for address, size in sizes.items() if address not in given)


def measure(device):
    if device == "cuda":
        from trainprobe.gpu.catalogue.cards import find_gpu
        from trainprobe.records.trial import Target, Trial
        from trainprobe.worker.devices.select import prepare

        prepare(Trial(Target("script", ""), find_gpu("a100-80gb")))
    for block in (perceptron, Gated, Mixer, Attention, convolutions):
        print(block.__name__, saved_bytes(block, device))


def main():
    runs = (
        subprocess.check_output([sys.executable, __file__, d], text=True) for d in ("cpu", "cuda")
    )
    real, simulated = (dict(map(str.split, text.splitlines())) for text in runs)
    for name, size in real.items():
        error = int(simulated[name]) / int(size) - 1
        outcome = "met" if abs(error) <= TARGET else "MISSED"
        print(f"{name:14} {int(size):12,} real, {error:+.2%} simulated, target 2% {outcome}")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
