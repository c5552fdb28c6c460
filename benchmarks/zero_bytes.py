"""ZeRO's bytes on rank 0 between steps: the virtual GPU against two real processes on the CPU.

    python benchmarks/zero_bytes.py

Both run this file as their program, and add up the storages of the tensors that are alive.
"""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

TARGET = 0.03
WIDTH, LAYERS = 1024, 8


def train(stage: int) -> None:
    import deepspeed
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler
    buckets = {"reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": stage, **buckets},
    }
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)))
    engine, *_ = deepspeed.initialize(model=model, config=config)
    for _ in range(3):
        rows = torch.randn(2, WIDTH, device=engine.device, dtype=torch.bfloat16)
        engine.backward(engine(rows).float().square().mean())
        engine.step()
    gc.collect()
    alive = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [t.untyped_storage() for t in alive if t.device.type == engine.device.type]
    if torch.distributed.get_rank() == 0:
        print("held", sum({each.data_ptr(): each.nbytes() for each in storages}.values()))


def held(*launcher: str, stage: int, **environment: str) -> int:
    command = [sys.executable, "-m", *launcher, str(Path(__file__).resolve()), str(stage)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    found = re.search(r"held (\d+)", done.stdout + done.stderr)
    return int(found[1]) if found else sys.exit(done.stdout + done.stderr)


def main() -> int:
    simulate = ("trainprobe", "fit", "--gpu", "a10", "--nproc", "2", "--show-output")
    torchrun = ("torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2")
    errors = []
    for stage in (1, 2, 3):
        real = held(*torchrun, stage=stage, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
        simulated = held(*simulate, stage=stage)
        errors.append(simulated / real - 1)
        print(
            f"stage {stage}: simulated {simulated:,}, real {real:,}, {errors[-1]:+.1%}", flush=True
        )
    return int(max(map(abs, errors)) > TARGET)


if __name__ == "__main__":
    sys.exit(train(int(sys.argv[1])) if sys.argv[1:] else main())
