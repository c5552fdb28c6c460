"""On a real GPU, records what nobody has published.

    python benchmarks/real_gpu.py [FOLDER [NAME...]]

Allocator traces with expandable segments and through an OOM, peaks with torch.compile, and the
workspace and time of single convolutions. Each goes into FOLDER as gzipped JSON.
"""

import contextlib
import gzip
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.benchmark import Timer


def train(width: int, rows: list[int], compiled: bool = False) -> None:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 8) for _ in range(6))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model) if compiled else model
    for count in rows:
        with contextlib.suppress(torch.OutOfMemoryError):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = forward(torch.randn(256, count, width, device="cuda")).mean()
            loss.backward()
            optimizer.step()


def trace() -> dict:
    torch.cuda.set_per_process_memory_fraction(6e9 / torch.cuda.mem_get_info()[1])
    torch.cuda.memory._record_memory_history(context=None)
    train(512, [32, 57, 41, 1024, 96, 20])
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    return {
        "limit": 6e9,
        "events": [[e["action"], e.get("addr"), e["size"], e["stream"]] for e in events],
    }


def peaks(compiled: bool) -> dict:
    train(1024, [64] * 4, compiled)
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }


def convolution(channels: int, side: int, kernel: int, dtype: torch.dtype, last: bool) -> dict:
    layout = torch.channels_last if last else torch.contiguous_format
    layer = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False)
    layer.to("cuda", dtype, memory_format=layout)
    x = torch.randn(32, channels, side, side).to("cuda", dtype, memory_format=layout)
    row = {"shape": list(x.shape), "kernel": kernel, "dtype": str(dtype), "channels_last": last}
    x.requires_grad_()
    y = layer(x)
    for name, call in {
        "forward": lambda: layer(x),
        "input_gradient": lambda: torch.autograd.grad(y, x, y, retain_graph=True),
        "weight_gradient": lambda: torch.autograd.grad(y, layer.weight, y, retain_graph=True),
    }.items():
        torch.cuda.reset_peak_memory_stats()
        kept = call()
        row[f"{name}_workspace"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del kept
        row[f"{name}_seconds"] = Timer("call()", globals={"call": call}).timeit(10).mean
    return row


def convolutions() -> list[dict]:
    shapes = [(64, 224), (64, 56), (128, 112), (256, 56), (256, 14), (512, 28), (512, 7)]
    cases = itertools.product(shapes, (1, 3), (torch.float32, torch.float16), (False, True))
    return [convolution(*shape, *rest) for shape, *rest in cases]


_ONE = "TRAINPROBE_RECORDING"
RECORDINGS = {
    "trace_oom": (trace, ""),
    "trace_expandable": (trace, "expandable_segments:True"),
    "trace_max_split": (trace, "max_split_size_mb:64"),
    "peaks_eager": (lambda: peaks(False), ""),
    "peaks_compiled": (lambda: peaks(True), ""),
    "convolutions": (convolutions, ""),
}


def record(folder: Path, name: str) -> None:
    found = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    found["data"] = RECORDINGS[name][0]()
    (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(found).encode()))


def failures(folder: Path, names: list[str]) -> list[str]:
    """Each needs a fresh allocator, and so a process of its own."""
    failed = []
    for name in names:
        (folder / f"{name}.json.gz").unlink(missing_ok=True)
        environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": RECORDINGS[name][1], _ONE: "1"}
        if subprocess.run([sys.executable, __file__, folder, name], env=environment).returncode:
            failed.append(name)
    return failed


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "recordings")
    folder.mkdir(parents=True, exist_ok=True)
    if _ONE in os.environ:
        record(folder, sys.argv[2])
    elif failed := failures(folder, sys.argv[2:] or list(RECORDINGS)):
        sys.exit(f"These recordings failed: {', '.join(failed)}.")
