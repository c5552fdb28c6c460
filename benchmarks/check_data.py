"""How fast `check` reads data, what that costs in memory, and what the whole-run checks add.

python benchmarks/check_data.py [rate] [memory] [added]
python benchmarks/check_data.py --target "train.py --lr 0.1"

Times are processor seconds of all the processes involved, so that a busy machine changes little.
"""

import argparse
import io
import resource
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from measure import report
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from trainprobe import check
from trainprobe.runner.runner import Runner
from trainprobe.worker.processes import cores
from trainprobe.worker.tasks.check.whole_run.survey import survey

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from check_spellings import CUDA, HAND_MADE, LONG, NEW, healthy
from sharing import Sharing


class Photos(Dataset):
    def __init__(self, count):
        noise = np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)
        self.count, self.file = count, io.BytesIO()
        Image.fromarray(noise).resize((500, 375)).save(self.file, "JPEG")
        self.change = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.change(Image.open(io.BytesIO(self.file.getvalue()))), index % 1000


class Rows(Dataset):
    """Holds nothing, however long it is."""

    def __init__(self, count, row):
        self.count, self.row = count, row

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.row + index % 1000, index % 10


def processor_seconds(work):
    def used():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before = used()
    work()
    return used() - before


def rate():
    for name, data in {
        "JPEG photos": Photos(1024),
        "rows of 512 tokens": Rows(60_000, torch.randint(30_000, (512,))),
        "rows of 20 numbers": Rows(100_000, torch.randn(20)),
    }.items():
        loader = DataLoader(data, 32, shuffle=True, num_workers=cores())
        bare = processor_seconds(lambda: sum(1 for _ in loader))  # noqa: B023
        ours = processor_seconds(lambda: survey(loader, 600, cores()))  # noqa: B023
        share = bare / ours
        report(f"{name}, of a bare loader's rate", f"{share:.0%}", "80%", share >= 0.8)


def memory():
    peaks = {}
    for count in (50_000, 250_000):
        # Workers keep nothing from one batch to the next, and tracing them would be slow.
        untraced = {"num_workers": 1, "worker_init_fn": lambda _: tracemalloc.stop()}
        loader = DataLoader(Rows(count, torch.randn(20)), 32, shuffle=True, **untraced)
        tracemalloc.start()
        survey(loader, 600, cores())
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    each = (peaks[250_000] - peaks[50_000]) / 200_000
    # A digest has 8 bytes, and the array that holds them keeps some room to grow.
    report("memory for each further sample", f"{each:.1f} B", "one digest", each < 10)


def added_to(name, run):
    """Against ten updates without them. A first run starts the server."""
    marks = []
    for only in ("finite", "finite", f"finite,{NEW}"):
        result = run(only=only, steps=10)
        processes = psutil.Process().children(recursive=True)
        marks.append(sum(sum(process.cpu_times()[:4]) for process in processes))
    used = (marks[2] - marks[1]) - (marks[1] - marks[0])
    report(f"added to {name[:48]}", f"{used:.1f} s", "under 20 s", used < 20)
    print(*(f"  {each.name}: {each.status}" for each in result.checks if each.name in NEW))


def added():
    with tempfile.TemporaryDirectory() as folder, Runner() as runner:
        for name, case in {
            "120,000 updates on the CPU": healthy(LONG),
            "120,000 updates on a virtual GPU": healthy(CUDA, LONG),
            "the same, in hand-made batches": healthy(CUDA, LONG, *HAND_MADE),
        }.items():
            added_to(name, partial(case.run, runner, Path(folder)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rate, memory, added)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--target", help="measure only what the checks add to this program")
    options = parser.parse_args()
    if options.target:
        with Runner() as shared:
            added_to(options.target, partial(check, options.target, _caller=Sharing(shared)))
    for chosen in () if options.target else options.parts:
        parts[chosen]()
