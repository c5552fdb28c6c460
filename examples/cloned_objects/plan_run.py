"""Plan 25 minutes on a T4: ten for synthetic images, then five epochs of Mask R-CNN."""

import sys
from pathlib import Path

import trainprobe

HERE = Path(__file__).parent

result = trainprobe.plan(
    HERE / "train.py",
    ["--batch-size", "{batch}"],
    gpu="t4",
    cpus=2,
    budget="25m",
    stages={f"{HERE / 'make_data.py'}:make_sample": "10m"},
    epochs=5,
    samples=[100, 250, 500, 1000, 2000],
    batch_sizes=[2, 4, 8],
)
(plan,), (stage,) = result.results, result.stages
if not plan.fits_budget:
    sys.exit(plan.reason)
print(f"About {plan.total_seconds / 60:.0f} minutes:")
print(
    f"python {HERE / 'train.py'} --samples {plan.samples} --synthetic {stage.samples} "
    f"--batch-size {plan.batch_size} --epochs {plan.epochs}"
)
