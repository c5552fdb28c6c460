"""A plan on the CPU against the full run that follows it.

Run it on a quiet machine: python benchmarks/plan_accuracy.py [BUDGET]
"""

import subprocess
import sys
import tempfile
import time

from measure import HERE, report

import trainprobe

JOB = HERE / "plan_job.py"
CASES = ("--model cnn", "--model mlp", "--model cnn --workers 2")
TARGET = 0.15


def full_run(args: str, epochs: int) -> float:
    command = [sys.executable, JOB, *args.split(), "--epochs", str(epochs)]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def main(budget: str = "30s") -> None:
    for args in CASES:
        (plan,) = trainprobe.plan(JOB, args, device="cpu", budget=budget).results
        if not plan.fits_budget:
            sys.exit(plan.reason)
        real = full_run(args, plan.epochs)
        error = plan.total_seconds / real - 1
        figure = f"{plan.total_seconds:.1f} s planned, {real:.1f} s run: {error:+.1%}"
        report(f"{args}, {plan.epochs} epochs", figure, f"{TARGET:.0%}", abs(error) <= TARGET)


if __name__ == "__main__":
    main(*sys.argv[1:])
