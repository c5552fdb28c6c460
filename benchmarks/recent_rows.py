"""The runs of recent.csv that can be rebuilt, and one steady step of each, kept in a cache.

    python benchmarks/recent_rows.py [PATTERN]

time_accuracy.py traces what is missing by itself. It takes about twenty minutes. Sources that
give only tokens a second are left out: their figures include evaluation and starting a loader's
workers, or come from kernels and precisions that they do not record.
"""

import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from time_rows import CACHE, Trace, load_trace, read_table, save_trace

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.gpu.timing.step import step_windows
from trainprobe.records.activity import SKIPPED, Activity
from trainprobe.records.trial import Trial
from trainprobe.runner.runner import Runner

HERE = Path(__file__).resolve().parent
Row = dict[str, str]

# The catalogue has no GTX 1650. Its rows are of memory only, and a T4 has the same architecture.
_CARDS = {
    "T4|1650": "t4", "A800": "a800", "H100": "h100", "4090": "rtx4090", "5090": "rtx5090",
    "Mahti": "a100-40gb", "A100": "a100-80gb", "V100": "v100-32gb",
}  # fmt: skip
_DECODER = {
    "width": r"\bd(\d+)",
    "inner": r"(?:d_ff|SwiGLU) (\d+)",
    "layers": r"(\d+) layers",
    "heads": r"(\d+) heads",
    "words": r"vocab (\d+)",
}
_CARDS_IN_A_NODE = 4  # of the only source that spans several


@dataclass
class Run:
    row: Row
    family: str
    script: str
    case: dict[str, Any]
    backend: dict[str, bool] = field(default_factory=dict)

    @property
    def owner(self) -> str:
        return self.row["source"].partition("/")[0]

    @property
    def gpu(self) -> str:
        return next(name for pattern, name in _CARDS.items() if re.search(pattern, self.row["gpu"]))

    @property
    def ranks(self) -> int:
        return int(self.row["n_gpus"])

    @property
    def is_compiled(self) -> bool:
        return "compile=True" in self.row["settings"]

    @property
    def name(self) -> str:
        words = [key if value is True else str(value) for key, value in self.case.items() if value]
        if "settings" in self.case:
            marks = re.findall(r"LoRA|nf4|plugin's own|Liger", self.row["settings"])
            words = [self.row["model"], self.row["batch"], *marks]
        return " ".join([self.owner, f"{self.ranks}x{self.gpu}", *words])

    @property
    def seconds(self) -> float | None:
        """For a step, if this row gives a speed."""
        value, samples = float(self.row["value"]), int(self.row["batch"]) * self.ranks
        return {"ms": value / 1e3, "samples/s": value and samples / value}.get(self.row["unit"])

    @property
    def path(self) -> Path:
        """The two GeForce cards choose the same kernels, and share their traces."""
        facts = json.dumps([self.script, self.case, self.gpu.replace("5090", "4090"), self.ranks])
        return CACHE / f"{hashlib.sha256(facts.encode()).hexdigest()[:16]}.pickle.gz"

    def trial(self) -> Trial:
        nodes = -(-self.ranks // _CARDS_IN_A_NODE)
        world = {"nproc": self.ranks // nodes, "nodes": nodes} if self.ranks > 1 else {}
        target = make_target(HERE / self.script, [json.dumps(self.case)])
        return Where(gpu=self.gpu, **world).trials(target)[0]


def recent_runs() -> list[Run]:
    """One for each row, so a run with a time and a peak comes twice."""
    rows = (row for row in read_table("recent.csv") if re.search("|".join(_CARDS), row["gpu"]))
    found = (_RECIPES.get(row["source"].partition("/")[0], lambda row: None)(row) for row in rows)
    return [run for run in found if run]


def _sizes(row: Row) -> dict[str, Any]:
    return {"batch": int(row["batch"]), "length": int(row["seq_or_size"])}


def _decoder(row: Row) -> Run | None:
    settings, precision = row["settings"], row["precision"]
    compiled, course = "compile=True" in settings, "CS336" in row["model"]
    checkpoint = bool(re.search("checkpoint=(full|selective)", settings))
    if compiled and checkpoint:  # the source's compiler fell back to eager code
        return None
    case = {key: int(re.search(pattern, row["model"])[1]) for key, pattern in _DECODER.items()}
    case |= _sizes(row) | {
        "half": "bfloat16" if "bf16" in precision else "float16" if "fp16" in precision else None,
        "tf32": "matmul" in precision,
        "sdpa": "SDPA" in settings,
        "einsum": course or "einsum linears=True" in settings,
        "copies": row["source"].startswith("yyin-dev"),
        "course": course,
        "checkpoint": checkpoint,
        "compiled": compiled,
    }
    family = "course decoder" if course else "small decoder"
    return Run(row, family, "recent_cases/decoder.py", case, {"matmul_tf32": case["tf32"]})


def _resnet(row: Row) -> Run:
    case = _sizes(row) | {"fp16": "fp16" in row["precision"]}
    return Run(row, "resnet", "recent_cases/resnet.py", case)


def _timm(row: Row) -> Run | None:
    if not row["model"].startswith("timm "):
        return None
    case = _sizes(row) | {"kind": "timm", "name": row["model"].split()[1]}
    return Run(row, case["name"], "recent_cases/compiled.py", case, {"cudnn_benchmark": True})


def _budgeted(row: Row) -> Run | None:
    budget = re.search(r"budget=([\d.]+)", row["settings"])
    if not budget or "aot_eager" in row["settings"] or "compile=True" not in row["settings"]:
        return None
    case = _sizes(row) | {"kind": "llama", "budget": float(budget[1])}
    return Run(row, "llama", "recent_cases/compiled.py", case)


def _fine_tuning(row: Row) -> Run | None:
    """Quantised weights and Triton kernels on one card are left to language_models.py."""
    if row["topic"] in ("quant", "kernels") and row["n_gpus"] == "1":
        return None
    case = {key: row[key] for key in ("model", "batch", "seq_or_size", "precision", "settings")}
    return Run(row, "llama", "language_model_cases/fms_case.py", case)


_RECIPES = {
    "starbeeva": _decoder, "luke396": _decoder, "yyin-dev": _decoder,
    "mvsjober": _resnet, "huggingface": _timm, "siddddd17": _budgeted,
    "foundation-model-stack": _fine_tuning,
}  # fmt: skip


def traced_runs(pattern: str = "") -> list[tuple[Run, Trace | str]]:
    """Those that give a speed. A string says why there is no trace."""
    runs = [run for run in recent_runs() if run.seconds and re.search(pattern, run.name)]
    path = os.pathsep.join([str(HERE / "memory_cases"), os.getenv("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=path), Runner() as runner:
        for run in (run for run in runs if not run.path.exists()):
            print(run.name, file=sys.stderr, flush=True)
            record = runner.run(replace(run.trial(), capped=False))
            is_whole = record.ending == "finished" and record.findings
            save_trace(run.path, _last_step(record.findings) if is_whole else record.detail)
    return [(run, load_trace(run.path)) for run in runs]


def _last_step(activity: Activity) -> Trace:
    window, calls = step_windows(activity)[-1], []
    for index in (call for span in window.spans for call in activity.spans[span].calls):
        operator = activity.operators[index]
        calls += operator.arguments["calls"] if operator.name == SKIPPED else [index]
    return Trace.of(activity.operators, calls[-(len(calls) // window.steps) :])


if __name__ == "__main__":
    traced_runs(*sys.argv[1:])
