"""Run `check` on every planted fault, on the healthy programs under five seeds, and on DistilBERT.

    python benchmarks/check_suite.py [faults] [healthy] [spellings] [distilbert] [--seeds 5]

The last part downloads distilbert/distilbert-base-uncased.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import trainprobe
from trainprobe.runner.runner import Runner

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import check_projects  # noqa: E402
import check_spellings  # noqa: E402
from check_cases import FAULTS, HEALTHY  # noqa: E402
from check_spellings import NEW  # noqa: E402


def count_right(runner, cases, seeds):
    right = 0
    for name, case in cases.items():
        for seed in seeds:
            only = {"only": ("finite", case.fails)} if case.fails else {}
            if complaint := case.complaint(case.run(runner, Path.cwd(), seed, **only)):
                print(f"{name}, seed {seed}: {complaint}", flush=True)
            right += not complaint
    return right


def faults(runner, options):
    right = count_right(runner, FAULTS, [0])
    print(f"planted faults caught and named: {right} of {len(FAULTS)} (target: all, at least 15)")
    return right == len(FAULTS)


def healthy(runner, options):
    """Each runs the checks that it is about, and the three of the whole run, which may skip."""
    right, runs, skips = 0, len(HEALTHY) * options.seeds, Counter()
    for seed, (name, case) in product(range(options.seeds), HEALTHY.items()):
        only = case.asked.get("only")
        result = case.run(runner, Path.cwd(), seed, only=f"{only},{NEW}" if only else ())
        undecided = [c.name for c in result.checks if c.name in NEW and c.status == "skip"]
        skips.update(f"{check} on {name}" for check in undecided)
        if complaint := replace(case, skips=(*case.skips, *undecided)).complaint(result):
            print(f"{name}, seed {seed}: {complaint}", flush=True)
        right += not complaint
    print(f"healthy runs that pass: {right} of {runs} (target: all, at least 8 programs x 5 seeds)")
    print(f"checks of the whole run that could not decide: {dict(skips)}")
    return right == runs


def spellings(runner, options):
    met = True
    for what, cases in (
        ("faults", check_spellings.FAULTS | check_projects.FAULTS),
        ("healthy", check_spellings.HEALTHY | check_projects.HEALTHY),
    ):
        right = count_right(runner, cases, [0])
        print(f"data, program and learning, {what} right: {right} of {len(cases)} (target: all)")
        met &= right == len(cases)
    return met


def distilbert(runner, options):
    began = time.perf_counter()
    target = f"{ROOT / 'examples' / 'distilbert_ner.py'}:job"
    result = trainprobe.check([target], ["--batch-size", options.batch_size])
    for check in result.checks:
        print(f"{check.status}  {check.name}: {check.detail}")
    lengths = {probe.shape.partition("x")[2] for probe in result.probes if probe.step_seconds}
    exact = [each.max_difference for each in (*result.reloads, *result.resumes)]
    print(f"lengths probed: {sorted(map(int, lengths))} (target: 32 and 512 among them)")
    print(f"reload and resume differ by {exact} (target: 0); {time.perf_counter() - began:.0f} s")
    passed = all(check.status == "pass" for check in result.checks[:5])
    return passed and exact == [0, 0] and lengths >= {"32", "512"}


def main():
    parts = {part.__name__: part for part in (faults, healthy, spellings, distilbert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=2, help="for DistilBERT")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Runner() as runner:
        os.chdir(folder)
        met = [parts[name](runner, options) for name in options.parts]
        os.chdir(ROOT)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
