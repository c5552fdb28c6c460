"""Simulated memory against published measurements from real GPUs. See docs/accuracy.md.

    python benchmarks/memory_accuracy.py [--rows] [PATTERN]

Each case is a plain script in memory_cases/, which gets the same treatment as a user's.
"""

import argparse
import csv
import json
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import mean

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.results import Fit
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner

HERE = Path(__file__).resolve().parent
MEASUREMENTS = HERE.parents[1] / "shared" / "measurements"
MIB = 1 << 20

GPUS = {"mem-run-estimator": "h100", "fitcheck": "t4", "xmem": "rtx3060", "carma": "a100-40gb"}
TARGETS = {"allocated": 0.015, "reserved": 0.04, "device": 0.06}
# For each published metric: its kind, and the figure of ours that answers it.
METRICS = {
    "allocated_after_load": ("loaded", lambda fit: fit.phases[0].after_bytes),
    "peak_allocated": ("allocated", lambda fit: fit.peak_allocated_bytes),
    "peak_reserved": ("reserved", lambda fit: fit.peak_reserved_bytes),
    "reserved_plus_context": ("device", lambda fit: fit.peak_device_bytes),
    "nvidia_smi_peak": ("device", lambda fit: fit.peak_device_bytes),
    "nvml_peak_minus_start": ("device", lambda fit: fit.peak_reserved_bytes),  # no context
}
# The H100 rows were measured with transformers 4.46.0, which ran these models differently.
SHIFTED_COPY = "4.46 made a shifted copy of the fp32 logits"
DRIFT = {
    "t5-large": "4.46 had only eager attention for T5",
    "gpt2-large": "4.46 did not widen GPT-2's logits to fp32",
    "google/gemma-2b": SHIFTED_COPY,
    "meta-llama/Llama-3.2-1B-Instruct": SHIFTED_COPY,
}
SETTINGS = (
    "library", "model", "model_args", "batch", "input_shape", "precision", "optimizer",
    "checkpointing", "attention", "zero_grad",
)  # fmt: skip


@dataclass
class Case:
    name: str
    source: str
    settings: dict[str, str]
    measured: dict[str, float]  # by metric

    @property
    def drift(self) -> str:
        """How the installed transformers differs from the one that was measured."""
        return "" if version("transformers") == "4.46.0" else DRIFT.get(self.settings["model"], "")

    def trial(self) -> Trial:
        script = HERE / "memory_cases" / f"{self.source.replace('-', '_')}.py"
        target = make_target(script, [json.dumps(self.settings)])
        return Where(gpu=GPUS[self.source]).trials(target)[0]


@dataclass
class Row:
    case: Case
    metric: str
    fit: Fit

    @property
    def kind(self) -> str:
        return METRICS[self.metric][0]

    @property
    def measured(self) -> float:
        return self.case.measured[self.metric]

    @property
    def predicted(self) -> int:
        return METRICS[self.metric][1](self.fit)

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1

    @property
    def on_device(self) -> float:
        """The measurement, with our context added where the source left it out."""
        return self.measured + self.fit.peak_device_bytes - self.predicted


def read_cases(pattern: str = "") -> list[Case]:
    cases: dict[str, Case] = {}
    for row in _read("memory.csv"):
        name = row["case_id"]
        if re.search(pattern, name):
            settings = {key: row[key] for key in SETTINGS}
            case = cases.setdefault(name, Case(name, row["source"], settings, {}))
            case.measured[row["metric"]] = float(row["value"])
    return list(cases.values())


def compare(case: Case, fit: Fit) -> list[Row]:
    known = fit.peak_device_bytes is not None
    return [Row(case, metric, fit) for metric in case.measured if known and metric in METRICS]


def is_wrong(case: Case, fit: Fit) -> bool:
    allowed = ("oom",) if "oom" in case.measured else ("fits", "tight")
    return fit.verdict not in allowed


def _read(name: str) -> list[dict[str, str]]:
    with open(MEASUREMENTS / name, newline="") as file:
        return list(csv.DictReader(file))


def print_case(case: Case, fit: Fit) -> None:
    figures = [
        f"{row.kind} {row.predicted / MIB:,.0f}/{row.measured / MIB:,.0f} {row.error:+.1%}"
        for row in compare(case, fit)
    ]
    figures += [f"({case.drift})"] if case.drift and figures else []
    print(f"{case.name:53} {fit.verdict:7}", "  ".join(figures) or fit.reason, flush=True)


def print_errors(rows: list[Row]) -> None:
    others: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for row in _read("other_predictors.csv"):
        others[row["system"]][row["case_id"], row["metric"]] = float(row["predicted"])
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.case.source + "*" * bool(row.case.drift), row.kind].append(row)
    print(f"\n{'source':18} {'metric':10} rows   mean  lowest highest  others, on their rows")
    for (source, kind), group in groups.items():
        errors = [row.error for row in group]
        rivals = filter(None, (_rival(name, found, group) for name, found in others.items()))
        print(
            f"{source:18} {kind:10} {len(group):4} {mean(map(abs, errors)):6.2%} "
            f"{min(errors):+7.1%} {max(errors):+7.1%}  {'; '.join(rivals)}"
        )
    for cause in dict.fromkeys(row.case.drift for row in rows if row.case.drift):
        print(f"* transformers {cause}")


def print_targets(title: str, rows: list[Row]) -> None:
    print(f"\n{title}")
    for kind, target in TARGETS.items():
        if errors := [abs(row.error) for row in rows if row.kind == kind]:
            outcome = f"target {target:.1%}, {'met' if mean(errors) <= target else 'MISSED'}"
            print(f"  {kind}: {mean(errors):.2%} over {len(errors)} rows, {outcome}")
    cases = {row.case.name: row for row in rows if row.kind in ("reserved", "device")}.values()
    above = sum(row.on_device > row.fit.peak_device_range_bytes[1] for row in cases)
    below = sum(row.on_device < row.fit.peak_device_range_bytes[0] for row in cases)
    print(f"  range: of {len(cases)} measured peaks, {above} lie above it and {below} below")


def _rival(name: str, predictions: dict[tuple[str, str], float], rows: list[Row]) -> str:
    shared = [row for row in rows if (row.case.name, row.metric) in predictions]
    if not shared:
        return ""
    theirs = mean(abs(predictions[r.case.name, r.metric] / r.measured - 1) for r in shared)
    ours = mean(abs(row.error) for row in shared)
    return f"{name.partition(' (')[0]} {theirs:.2%} (ours {ours:.2%}, {len(shared)} rows)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for case ids")
    parser.add_argument("--rows", action="store_true", help="print each case, simulated/real MiB")
    options = parser.parse_args()
    if not MEASUREMENTS.is_dir():
        parser.error(f"the measurements are not in {MEASUREMENTS}")
    if not (cases := read_cases(options.pattern)):
        parser.error(f"no case matches {options.pattern!r}")
    rows, wrong = [], 0
    with Runner() as runner:
        for case in cases:
            fit = assess(runner, case.trial()).fit
            rows += compare(case, fit)
            wrong += is_wrong(case, fit)
            if options.rows or is_wrong(case, fit):
                print_case(case, fit)
    print_errors(rows)
    print_targets("all rows", rows)
    if any(row.case.drift for row in rows):
        print_targets("without those marked *", [row for row in rows if not row.case.drift])
    print(f"\nverdicts: {wrong} of {len(cases)} wrong or unknown, target 0")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
