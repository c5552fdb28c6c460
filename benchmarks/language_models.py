"""Fine-tuning and generation against published measurements. See docs/language-models.md.

    python benchmarks/language_models.py [--libraries FOLDER] [--keep FOLDER] [PATTERN]

FOLDER/SOURCE/site-packages holds the library versions that a source measured with, where SOURCE is
fms, liger or optimum. Without it, the installed versions run. The nf4 rows of memory.csv are
scored by memory_accuracy.py.
"""

import argparse
import csv
import json
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from unittest import mock

import kept
from memory_accuracy import HERE, MEASUREMENTS

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.records.results import Fit
from trainprobe.runner.runner import Runner

SOURCES = {
    "foundation-model-stack/fms-acceleration": "fms",
    "linkedin/Liger-Kernel": "liger",
    "huggingface/optimum-benchmark": "optimum",
}
SETTINGS = ("gpu", "n_gpus", "model", "batch", "seq_or_size", "precision", "settings")
UNITS = {"bytes": 1, "MiB": 1 << 20, "MB(1e6)": 1e6, "ms": 1e-3}
TARGETS = {"allocated": 0.03, "time": 0.15}


def _generation_seconds(fit: Fit) -> float | None:
    found = fit.generation
    tokens = found and found.sequences * (found.new_tokens - 1)
    return found and found.prefill_seconds + tokens / found.tokens_per_second


# For each published metric: its kind, and the figure of ours that answers it.
METRICS = {
    "peak_allocated": ("allocated", lambda fit: fit.peak_allocated_bytes),
    "peak_reserved": ("reserved", lambda fit: fit.peak_reserved_bytes),
    "step_time": ("time", lambda fit: fit.step_seconds),
    "fwd_bwd_time": ("time", lambda fit: fit.step_seconds),
    "forward_time": ("time", lambda fit: fit.step_seconds),
    "generate_time": ("time", _generation_seconds),
}


@dataclass
class Case:
    source: str
    row: dict[str, str]
    measured: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        row = self.row
        words = re.findall(
            r"LoRA|full fine|FSDP1|plugin's own|Liger-d|flash-attention", row["settings"]
        )
        words += re.findall(r"nf4|4-bit", row["precision"]) + re.findall("4090", row["gpu"])
        model = row["model"].rpartition("/")[2]
        return " ".join([self.source, model, f"b{row['batch']}", row["seq_or_size"], *words])

    @property
    def libraries(self) -> str:
        """The rows with a fused loss used a plugin's kernels, for which today's Liger stands in."""
        return "" if "Liger-derived" in self.row["settings"] else self.source

    def fit(self, runner: Runner, keep: Path | None) -> Fit:
        script = HERE / "language_model_cases" / f"{self.source}_case.py"
        gpu = "rtx4090" if "4090" in self.row["gpu"] else "a100-80gb"
        ranks = {"nproc": int(self.row["n_gpus"])} if self.row["n_gpus"] != "1" else {}
        (trial,) = Where(gpu=gpu, **ranks).trials(make_target(script, [json.dumps(self.row)]))
        return kept.fit_of(runner, trial, self.name, keep)


def read_cases(pattern: str) -> list[Case]:
    cases: dict[tuple[str, ...], Case] = {}
    with open(MEASUREMENTS / "recent.csv", newline="") as file:
        for row in csv.DictReader(file):
            if source := SOURCES.get(row["source"]):
                settings = {key: row[key] for key in SETTINGS}
                case = cases.setdefault((source, *settings.values()), Case(source, settings))
                metric, value = row["metric"], float(row["value"]) * UNITS.get(row["unit"], 1)
                if metric == "samples_per_s":
                    metric, value = "step_time", int(row["batch"]) / value
                case.measured[metric] = value
    return [case for case in cases.values() if re.search(pattern, case.name)]


def score(case: Case, fit: Fit, errors: dict[tuple[str, str], list[float]]) -> bool:
    """Print the case and add its errors. Returns whether the verdict is wrong."""
    figures = []
    for metric in (name for name in METRICS if name in case.measured):
        kind, answer = METRICS[metric]
        if predicted := answer(fit):
            errors[case.source, kind].append(error := predicted / case.measured[metric] - 1)
            figures.append(f"{kind} {error:+.1%}")
    is_wrong = fit.verdict not in (
        ("oom", "tight") if "oom" in case.measured else ("fits", "tight")
    )
    figures += (
        [f"WRONG {fit.reason}"] if is_wrong else ["published as oom"] * ("oom" in case.measured)
    )
    print(f"{case.name:75} {fit.verdict:7}", "  ".join(figures), flush=True)
    return is_wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for cases")
    parser.add_argument("--libraries", type=Path, help="a folder of the measured versions")
    parser.add_argument("--keep", type=Path, help=kept.HELP)
    options = parser.parse_args()
    if not MEASUREMENTS.is_dir():
        parser.error(f"the measurements are not in {MEASUREMENTS}")
    cases, wrong = read_cases(options.pattern), 0
    errors: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name in dict.fromkeys(case.libraries for case in cases):
        first = [options.libraries / name / "site-packages"] if options.libraries and name else []
        path = os.pathsep.join(
            map(str, [*first, HERE / "memory_cases", os.getenv("PYTHONPATH", "")])
        )
        with mock.patch.dict(os.environ, PYTHONPATH=path), Runner() as runner:
            for case in (case for case in cases if case.libraries == name):
                wrong += score(case, case.fit(runner, options.keep), errors)
    print()
    for (_, kind), found in list(errors.items()):
        errors["all", kind] += found
    for (source, kind), found in errors.items():
        error, target = mean(map(abs, found)), TARGETS.get(kind)
        outcome = (
            f", target {target:.0%}, {'met' if error <= target else 'MISSED'}" if target else ""
        )
        print(f"{source:8} {kind:10} {error:6.1%} over {len(found)} rows{outcome}")
    print(f"verdicts: {wrong} of {len(cases)} wrong or unknown, target 0")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
