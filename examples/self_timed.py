"""Times a convolution and a small U-Net with its own stopwatch, by precision and batch size.

    trainprobe fit --gpu a100-40gb --show-output examples/self_timed.py

Under --gpu its times are predictions. `trainprobe bench conv64 unet128` has the same two networks.
"""

import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

ROUNDS, CALLS = 5, 20
MODES = {"fp32": None, "tf32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def joined(coarse, skip):
    return torch.cat([F.interpolate(coarse, scale_factor=2), skip], dim=1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.middle = conv(3, 32), conv(32, 64), conv(64, 64)
        self.up2, self.up1 = conv(128, 32), conv(64, 3)

    def forward(self, x):
        first = self.down1(x).relu()
        second = self.down2(F.max_pool2d(first, 2)).relu()
        x = self.middle(F.max_pool2d(second, 2)).relu()
        x = self.up2(joined(x, second)).relu()
        return self.up1(joined(x, first))


@torch.inference_mode()
def milliseconds(model, x, mode):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = mode == "tf32"

    def one_round():
        began = time.perf_counter()
        for _ in range(CALLS):
            with torch.autocast("cuda", MODES[mode], enabled=MODES[mode] is not None):
                model(x)
        torch.cuda.synchronize()  # or the timer would see only the launching
        return (time.perf_counter() - began) / CALLS * 1e3

    one_round()  # to warm up
    return statistics.median([one_round() for _ in range(ROUNDS)])


def main():
    cases = [("conv64", conv(64, 64), (64, 56, 56), 32), ("unet128", UNet(), (3, 128, 128), 16)]
    for name, model, shape, largest in cases:
        model.cuda().eval()
        for batch in (1, largest):
            x = torch.randn(batch, *shape, device="cuda")
            for mode in MODES:
                print(f"{name} batch {batch} {mode}: {milliseconds(model, x, mode):.4f} ms")


if __name__ == "__main__":
    main()
