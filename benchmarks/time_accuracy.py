"""Predicted step times against published ones, on rows left out of the fit. See docs/time.md.

    python benchmarks/time_accuracy.py [--rows]

Each row is predicted three times, by constants fitted without its model's family, without its
card, and without both. The first run traces the workloads, which takes about half an hour;
later ones take about five minutes.
"""

import argparse
import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from time_fit import Case, Problem, model_cases, operator_cases
from time_rows import MEASUREMENTS, read_table

from trainprobe.commands.plan.schedule import MOST_MARGIN
from trainprobe.gpu.timing.predict import Lanes, Prediction

FOLDS = 5
SCHEMES = ("family", "card", "both")
TRAINING_TARGET, H100_TARGET, PAIR_TARGET, COVERAGE_TARGET = 0.12, 0.139, 0.15, 0.8
MARGIN_TARGET = 0.9


@dataclass
class Row:
    case: Case
    predictions: dict[str, Prediction]  # by what was left out

    def error(self, scheme: str) -> float:
        return self.predictions[scheme].seconds / self.case.seconds - 1

    def is_covered(self, scheme: str) -> bool:
        return self.predictions[scheme].low <= self.case.seconds <= self.predictions[scheme].high


def predict_left_out(cases: list[Case]) -> list[Row]:
    everything = cases + operator_cases()
    problem = Problem(everything)
    largest_first = Counter(case.family for case in cases).most_common()
    fold_of = {family: place % FOLDS for place, (family, _) in enumerate(largest_first)}
    folds = np.array([fold_of.get(case.family, FOLDS) for case in everything])
    cards = np.array([case.gpu.name for case in everything])

    @cache
    def without(fold: int, card: str) -> dict[str, float]:
        return problem.fit((folds != fold) & (cards != card))

    def predict(case: Case, scheme: str) -> Prediction:
        fold = -1 if scheme == "card" else fold_of[case.family]
        constants = without(fold, "" if scheme == "family" else case.gpu.name)
        timeline = Lanes(case.trace.operators, case.gpu, case.backend, constants)
        return timeline.repeat(case.trace.sequence)

    return [Row(case, {scheme: predict(case, scheme) for scheme in SCHEMES}) for case in cases]


def mean_error(rows: list[Row], scheme: str) -> float:
    return fmean(abs(row.error(scheme)) for row in rows)


def coverage(rows: list[Row], scheme: str) -> float:
    return fmean(row.is_covered(scheme) for row in rows)


def within_margin(rows: list[Row], scheme: str) -> float:
    """The share that took no longer than a plan allows."""
    return fmean(row.case.seconds <= MOST_MARGIN * row.predictions[scheme].seconds for row in rows)


def figures(measure: Callable[[list[Row], str], float], rows: list[Row]) -> str:
    return "".join(f"{measure(rows, scheme):8.1%}" for scheme in SCHEMES)


def print_groups(title: str, rows: list[Row], key: Callable[[Case], str]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row.case)].append(row)
    schemes = "".join(f"{scheme:>8}" for scheme in SCHEMES)
    print(f"\n{'':31}{'mean error, without its':>24}{'in the range':>26}")
    print(f"{title:26} rows{schemes}  {schemes}")
    for name, group in sorted(groups.items()):
        print(f"{name:26} {len(group):4}{figures(mean_error, group)}  {figures(coverage, group)}")


def print_rivals(rows: list[Row]) -> None:
    others: dict[str, dict[str, float]] = defaultdict(dict)
    for row in read_table("other_predictors.csv"):
        if row["unit"] == "ms":
            system = f"{row['system'].removeprefix('PyTorch ').partition(' (')[0]}, {row['metric']}"
            others[system][row["case_id"]] = float(row["predicted"]) / 1e3
    print(f"\n{'others, on their rows':48} rows  theirs    ours, without family, card, both")
    for system, found in others.items():
        shared = [row for row in rows if row.case.name in found]
        theirs = fmean(abs(found[row.case.name] / row.case.seconds - 1) for row in shared)
        print(f"{system:48} {len(shared):4} {theirs:7.1%}{figures(mean_error, shared)}")


def print_targets(rows: list[Row]) -> bool:
    training = [row for row in rows if row.case.trains]
    h100 = [row for row in rows if row.case.group == "mem-run-estimator"]
    t4 = [row for row in rows if row.case.gpu.name == "t4"]
    pairs = [row for row in rows if row.case.ranks == 2]
    compiled = [row for row in rows if row.case.is_compiled]
    outcomes = []
    print()
    for scheme in SCHEMES:
        for name, value, target, sign in (
            ("error on training rows", mean_error(training, scheme), TRAINING_TARGET, 1),
            ("error on the H100 rows", mean_error(h100, scheme), H100_TARGET, 1),
            ("error on the T4 rows", mean_error(t4, scheme), TRAINING_TARGET, 1),
            ("error on two GPUs", mean_error(pairs, scheme), PAIR_TARGET, 1),
            ("error on compiled rows", mean_error(compiled, scheme), TRAINING_TARGET, 1),
            ("compiled rows in the range", coverage(compiled, scheme), COVERAGE_TARGET, -1),
            ("training rows in the range", coverage(training, scheme), COVERAGE_TARGET, -1),
            ("all rows in the range", coverage(rows, scheme), COVERAGE_TARGET, -1),
            ("training in plan's margin", within_margin(training, scheme), MARGIN_TARGET, -1),
        ):
            outcomes.append(sign * value <= sign * target)
            outcome = "met" if outcomes[-1] else "MISSED"
            print(f"without {scheme:6} {name:26} {value:6.1%}, target {target:.1%}, {outcome}")
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", action="store_true", help="print every row, and those not built")
    options = parser.parse_args()
    if not MEASUREMENTS.is_dir():
        parser.error(f"the measurements are not in {MEASUREMENTS}")
    gc.disable()  # the traces are millions of objects, and hold no cycles
    cases, left = model_cases()
    rows = predict_left_out(cases)
    if options.rows:
        for row in rows:
            errors = "".join(f"{row.error(scheme):+8.1%}" for scheme in SCHEMES)
            print(f"{row.case.name:90} {row.case.seconds * 1e3:9.1f} ms{errors}")
        print(*left, sep="\n")
    families = len({case.family for case in cases})
    print(f"{len(rows):,} rows of {families} families; {len(left)} more could not be rebuilt")
    print_groups("source", rows, lambda case: case.group)
    print_groups("card", rows, lambda case: case.gpu.name)
    t4 = [row for row in rows if row.case.gpu.name == "t4"]
    print_groups("T4", t4, lambda case: "fused attention" if "sdpa" in case.name else "the rest")
    launching = [row for row in rows if row.predictions["family"].bound == "launch"]
    slowest = max(1 / (1 + row.error("family")) for row in launching)
    print(
        f"\n{len(launching)} rows are bound by launching. Without their family, they took at most"
    )
    print(
        f"{slowest:.2f} times as long, and {within_margin(launching, 'family'):.0%} kept to a plan."
    )
    print_rivals(rows)
    return 0 if print_targets(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
