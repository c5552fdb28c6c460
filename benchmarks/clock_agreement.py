"""The example programs that time themselves, under the predicted clock. See docs/whole-run.md.

python benchmarks/clock_agreement.py [GPU ...]
"""

import re
import sys

from measure import EXAMPLES, fit, report

import trainprobe

TARGET, MOST_SECONDS = 0.1, 60


def against_bench(gpu: str) -> None:
    output = fit("--gpu", gpu, EXAMPLES / "self_timed.py")[2]["output"]
    printed = re.findall(r"(\w+) batch (\d+) (\w+): ([\d.]+) ms", output)
    own = {(case, int(batch), mode): float(ms) for case, batch, mode, ms in printed}
    rows = trainprobe.bench("conv64 unet128", gpu=gpu, modes="fp32,tf32,fp16,bf16").rows
    errors = [own[r.case, r.batch_size, r.mode] / r.ms_per_batch - 1 for r in rows]
    figure, is_met = f"{min(errors):+.1%} to {max(errors):+.1%}", max(map(abs, errors)) <= TARGET
    report(f"{len(errors)} times on {gpu}, against bench", figure, f"{TARGET:.0%}", is_met)


def own_budget() -> None:
    seconds, _, result = fit("--gpu", "t4", EXAMPLES / "mask_rcnn_budget.py")
    lines = result["output"].count("epochs")
    figure, is_met = f"{seconds:.0f} s, {lines} lines", seconds < MOST_SECONDS and lines == 12
    report("Mask R-CNN, with a budget of its own", figure, f"{MOST_SECONDS} s", is_met)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("t4", "a100-40gb"):
        against_bench(name)
    own_budget()
