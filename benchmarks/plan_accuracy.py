"""A plan on the CPU against the full run that follows it.

Run it on a quiet machine: python benchmarks/plan_accuracy.py [BUDGET]
"""

import statistics
import subprocess
import sys
import tempfile
import time

from measure import HERE, report

import trainprobe

JOB = HERE / "plan_job.py"
CASES = ("--model cnn", "--model mlp", "--model cnn --workers 2")
TARGET = 0.15
ROUNDS = 3  # on shared cores, two identical runs can differ by more than the target


def full_run(args: str, epochs: int) -> float:
    command = [sys.executable, JOB, *args.split(), "--epochs", str(epochs)]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def error_of_one_plan(args: str, budget: str) -> float:
    (plan,) = trainprobe.plan(JOB, args, device="cpu", budget=budget).results
    if not plan.fits_budget:
        sys.exit(plan.reason)
    return plan.total_seconds / full_run(args, plan.epochs) - 1


def main(budget: str = "20s") -> None:
    for args in CASES:
        errors = [error_of_one_plan(args, budget) for _ in range(ROUNDS)]
        median = statistics.median(errors)
        figure = f"{median:+.1%} ({', '.join(f'{error:+.0%}' for error in errors)})"
        report(f"{args}, median and each", figure, f"{TARGET:.0%}", abs(median) <= TARGET)


if __name__ == "__main__":
    main(*sys.argv[1:])
