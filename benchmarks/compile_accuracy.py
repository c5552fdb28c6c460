"""Simulated torch.compile against published runs. See docs/compile.md.

    python benchmarks/compile_accuracy.py [PATTERN]

Runs with checkpointing are left out: their source's compiler fell back to eager code.
"""

import csv
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.gpu.timing.step import step_time
from trainprobe.runner.runner import Runner

HERE = Path(__file__).resolve().parent
ROWS = HERE.parents[1] / "shared" / "measurements" / "recent.csv"
TARGETS = {"allocated": 0.05, "step time": 0.12}
METRICS = {"peak_allocated": "allocated", "step_time": "step time", "forward_time": "step time"}
UNITS = {"GB(1e9)": 1e9, "bytes": 1, "ms": 1e-3}
DECODER = {
    "width": r"\bd(\d+)",
    "inner": r"(?:d_ff|SwiGLU) (\d+)",
    "layers": r"(\d+) layers",
    "heads": r"(\d+) heads",
    "words": r"vocab (\d+)",
}
# The catalogue has no GTX 1650. Its rows are of memory only, and a T4 has the same architecture.
CARDS = {
    "starbeeva": "t4",
    "siddddd17": "t4",
    "luke396": "a800",
    "yyin-dev": "h100",
    "huggingface": "rtx4090",
}


def case_of(row: dict[str, str]) -> dict | None:
    """None for a run that cannot be rebuilt."""
    owner, settings = row["source"].partition("/")[0], row["settings"]
    if "compile=True" not in settings or owner not in CARDS or row["metric"] not in METRICS:
        return None
    if re.search("checkpoint=(full|selective)|einsum linears=True|aot_eager", settings):
        return None
    case = {"batch": int(row["batch"]), "length": int(row["seq_or_size"])}
    case |= {"gpu": CARDS[owner], "tf32": "matmul" in row["precision"]}
    if owner == "huggingface":
        is_known = row["model"].startswith("timm ") and row["gpu"].endswith("4090")
        return case | {"kind": "timm", "name": row["model"].split()[1]} if is_known else None
    if budget := re.search(r"budget=([\d.]+)", settings):
        return case | {"kind": "llama", "budget": float(budget[1])}
    case |= {key: int(re.search(pattern, row["model"])[1]) for key, pattern in DECODER.items()}
    case |= {"fp16": "fp16" in row["precision"], "foreach": "hand" not in row["optimizer"]}
    return case | {"kind": "decoder", "sdpa": "SDPA" in settings}


def main() -> None:
    cases = defaultdict(list)
    for row in csv.DictReader(ROWS.read_text().splitlines()):
        if (case := case_of(row)) and re.search("".join(sys.argv[1:]), json.dumps(case)):
            cases[json.dumps(case)].append(row)
    errors = defaultdict(list)
    with Runner() as runner:
        for text, rows in cases.items():
            case = json.loads(text)
            target = make_target(HERE / "memory_cases" / "compiled.py", [text])
            (trial,) = Where(gpu=case["gpu"]).trials(target)
            found = assess(runner, trial)
            step = found.fit.verdict != "unknown" and step_time(found.activity, trial.gpu)
            print(*case.values(), found.fit.verdict, *found.activity.uncompiled, end=": ")
            for row in rows if step else ():
                kind = METRICS[row["metric"]]
                ours = step.prediction.seconds
                ours = found.fit.peak_allocated_bytes if kind == "allocated" else ours
                errors[kind].append(ours / float(row["value"]) / UNITS[row["unit"]] - 1)
                print(f"{kind} {errors[kind][-1]:+.1%}", end="  ")
            print("" if step else found.fit.reason, flush=True)
    for kind, found in errors.items():
        average = mean(map(abs, found))
        print(
            f"{kind}: {average:.1%} over {len(found)} rows, from {min(found):+.1%} to "
            f"{max(found):+.1%}; target {TARGETS[kind]:.0%}, "
            f"{'met' if average <= TARGETS[kind] else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
