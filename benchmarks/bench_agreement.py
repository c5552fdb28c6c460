"""Checks `trainprobe bench` against torch.utils.benchmark, and against itself.

python benchmarks/bench_agreement.py [--device cuda] [--quick]
"""

import argparse
import statistics
import subprocess
import sys
import time

import torch
from torch.utils.benchmark import Timer

from trainprobe.commands.bench.command import answer, make_order, make_trials
from trainprobe.commands.options.setup import Where
from trainprobe.records.modes import STRICT
from trainprobe.runner.runner import Runner
from trainprobe.worker.tasks.bench.cases import BUILT_IN
from trainprobe.worker.tasks.bench.machine import steady_heap
from trainprobe.worker.tasks.bench.switches import switched_on


def our_rows(runner, case, modes, device, seconds):
    order = make_order(modes, batch_sizes=1, duration=seconds)
    return answer(runner, make_trials(case, (), order, Where(device=device))).rows


def timer_ms(case, device, seconds):
    model = BUILT_IN[case].model().to(device).eval()
    x = torch.randn(1, *BUILT_IN[case].sample, device=device)
    timer = Timer("model(x)", globals={"model": model, "x": x}, num_threads=torch.get_num_threads())
    with switched_on(STRICT), torch.inference_mode():
        return timer.blocked_autorange(min_run_time=seconds).median * 1e3


def report(text, met):
    print(f"{text}: {'met' if met else 'MISSED'}")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    seconds, pairs, tries = (0.3, 3, 4) if args.quick else (0.5, 25, 20)
    steady_heap()  # as in the worker, or the two processes would differ by their page faults
    results = []
    with Runner() as runner:
        for case in ("conv64", "unet128"):
            ours, theirs = [], []
            for _ in range(pairs):  # in turn, so that drift falls on both
                ours.append(our_rows(runner, case, "fp32", args.device, seconds)[0].ms_per_batch)
                theirs.append(timer_ms(case, args.device, seconds))
            a, b = statistics.median(ours), statistics.median(theirs)
            text = f"{case}: {a:.3f} ms, Timer {b:.3f} ms, {a / b - 1:+.1%} (target: within 5%)"
            print(f"{case}: Timer itself gave {min(theirs):.3f} to {max(theirs):.3f} ms")
            results.append(report(text, abs(a / b - 1) <= 0.05))
        ties = sum(
            our_rows(runner, "conv64", "fp32,fp32", args.device, seconds)[1].standing == "tie"
            for _ in range(tries)
        )
        text = f"fp32 against itself: {ties} ties in {tries} (target: 19 in 20)"
        results.append(report(text, ties >= 0.95 * tries))
    if not args.quick:
        start = time.perf_counter()
        command = [sys.executable, "-m", "trainprobe", "bench", "--device", "cpu"]
        subprocess.run(command, check=True, capture_output=True)
        taken = time.perf_counter() - start
        results.append(report(f"built-in run on the CPU: {taken:.0f} s (target: 60)", taken <= 60))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
