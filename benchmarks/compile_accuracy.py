"""Simulated torch.compile against published runs. See docs/compile.md.

    python benchmarks/compile_accuracy.py [--keep FOLDER] [PATTERN]

time_accuracy.py scores the step times of the runs in recent_rows.py, which the time model is
fitted to. The times here are of runs that it has not seen.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import kept
from measure import HERE, report
from recent_rows import Row, recent_runs
from time_rows import read_table

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner

TARGETS = {"allocated": 0.05, "step time": 0.12, "reserved": 0.04}
UNITS = {"GB(1e9)": 1e9, "GiB": 1 << 30, "bytes": 1}
KINDS = {
    "peak_allocated": "allocated", "peak_active": "allocated", "peak_reserved": "reserved",
    "reserved_at_epoch_end": "reserved",
}  # fmt: skip
CARDS_IN_A_NODE = 8


def recipe(row: Row) -> tuple[str, str, dict] | None:
    """The script, the card and the case. None where docs/compile.md says why it is left out."""
    model, settings = row["model"], row["settings"]
    case = {"batch": int(row["batch"]), "length": int(row["seq_or_size"])}
    if row["source"].startswith("rasbt") and row["unit"] in UNITS:
        return "gpt.py", "a100-80gb", case | {"words": int(model.split()[-1]), "compiled": True}
    if "vit_huge" in model:
        return "vit.py", "rtx4070ti-super", case | {"optimizer": row["optimizer"].split()[1]}
    case |= {"chunked": "Chunked" in settings, "early": "into backward" in settings}
    case |= {"checkpoint": "checkpointing" in settings.lower()}
    if "FSDP2" in settings and "H100" in row["gpu"] and row["unit"] in UNITS:
        return "llama.py", "h100-nvl" if "96GB" in row["gpu"] else "h100", case | {"size": "8B"}
    if "3B (torchtune)" in model and "Offloading" not in settings:
        return "llama.py", "a100-80gb", case | {"size": "3B"}
    return None


def runs() -> Iterator[tuple[str, Trial, Row]]:
    for run in recent_runs():
        if run.is_compiled and run.row["metric"] in KINDS:
            yield run.name, run.trial(), run.row
    for row in read_table("recent.csv"):
        if "compile=True" in row["settings"] and (found := recipe(row)):
            (script, gpu, case), ranks = found, int(row["n_gpus"])
            nodes = -(-ranks // CARDS_IN_A_NODE)
            world = {"nproc": ranks // nodes, "nodes": nodes} if ranks > 1 else {}
            target = make_target(HERE / "recent_cases" / script, [json.dumps(case)])
            words = (key if value is True else value for key, value in case.items() if value)
            name = " ".join(map(str, [row["source"], f"{ranks}x{gpu}", *words]))
            yield name, Where(gpu=gpu, **world).trials(target)[0], row


def measured(row: Row) -> tuple[str, float]:
    value, samples = float(row["value"]), int(row["batch"])
    if row["metric"] in KINDS:
        return KINDS[row["metric"]], value * UNITS[row["unit"]]
    return "step time", samples * (
        int(row["seq_or_size"]) if "tokens" in row["unit"] else 1
    ) / value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for runs")
    parser.add_argument("--keep", type=Path, help=kept.HELP)
    options = parser.parse_args()
    errors, fits = defaultdict(list), {}
    with Runner() as runner:
        for name, trial, row in (run for run in runs() if re.search(options.pattern, run[0])):
            if name not in fits:
                fits[name] = kept.fit_of(runner, trial, name, options.keep)
            fit, (kind, real) = fits[name], measured(row)
            ours = fit.step_seconds if kind == "step time" else getattr(fit, f"peak_{kind}_bytes")
            errors[kind] += [ours / real - 1] if ours else []
            figure = f"{kind} {ours / real - 1:+.1%}" if ours else fit.reason
            print(f"{name:70} {fit.verdict:7} {figure}", *fit.incomplete_reasons[:1], flush=True)
    for kind, found in errors.items():
        error, target = mean(map(abs, found)), TARGETS[kind]
        report(f"{kind}, {len(found)} rows", f"{error:.1%}", f"{target:.0%}", error <= target)


if __name__ == "__main__":
    main()
