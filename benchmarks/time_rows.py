"""The published step times that the time model is fitted to and scored on, with their traces."""

import csv
import gzip
import hashlib
import json
import os
import pickle
import random
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from trainprobe.records.activity import Operator

MEASUREMENTS = Path(__file__).resolve().parents[2] / "shared" / "measurements"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "trainprobe-time-traces"
SEED = 0
TRAINED_MODELS = 300  # of the timm models that have training rows
INFERRED_MODELS = 200  # of those that have inference rows

_WAIT = Operator("trainprobe::download", {"bytes": 4, "waits": True}, (), ())
_SETTINGS = (
    "source", "model", "model_args", "mode", "batch", "input_shape", "precision", "optimizer",
    "memory_format", "checkpointing", "attention",
)  # fmt: skip
# A name that contains a key belongs to its family. Other families are the name's first word.
_RELATIVES = {
    "resnet": r"res2?ne[tx]|resnest|senet", "efficientnet": r"efficientnet|tinynet",
    "mobilenet": r"mobilenet|mnasnet|fbnet|lcnet|spnasnet|hardcorenas", "convnext": r"convnext",
    "regnet": r"regnet", "nfnet": r"nfnet", "swin": r"swin", "maxvit": r"maxx?vit|coatne",
    "vit": r"^(vit|deit|beit|eva|flexivit|naflexvit)(\d|v\d|_)", "darknet": r"darknet|^cs3",
    "gpt": r"^gpt", "llama": r"llama|smollm", "xception": r"xception", "inception": r"inception",
    "mixer": r"^(g?mixer|resmlp|gmlp)", "mixnet": r"mixnet", "densenet": r"densenet",
}  # fmt: skip


@dataclass
class Trace:
    operators: list[Operator]
    sequence: list[int]

    @staticmethod
    def of(operators: list[Operator], calls: list[int]) -> "Trace":
        """With only the operators that are called, and a wait for the device at the end."""
        places = {index: place for place, index in enumerate(dict.fromkeys(calls))}
        kept = [*(operators[index] for index in places), _WAIT]
        return Trace(kept, [*(places[index] for index in calls), len(places)])


def read_table(name: str) -> list[dict[str, str]]:
    opener = gzip.open if name.endswith(".gz") else open
    with opener(MEASUREMENTS / name, "rt", newline="") as file:
        return list(csv.DictReader(file))


def family(model: str) -> str:
    """Versions of one design, such as ghostnet and ghostnetv2, are left out together."""
    return _design(model).removesuffix("v")


def _design(model: str) -> str:
    name = model.lower().rpartition("/")[2]
    known = (family for family, pattern in _RELATIVES.items() if re.search(pattern, name))
    return next(known, None) or re.match(r"[a-z]*\d?[a-z]{2,}|[a-z]+", name)[0]


def chosen_rows() -> list[dict[str, str]]:
    """Every usable row of the small sources, and all rows of a seeded sample of timm's models."""
    rows = [row for row in read_table("time.csv.gz") if _is_usable(row)]
    rank = _ranks({row["model"] for row in rows if row["source"] == "timm"})
    kept = [row for row in rows if row["source"] != "timm"]
    for mode, count in (("train", TRAINED_MODELS), ("infer", INFERRED_MODELS)):
        group = [row for row in rows if (row["source"], row["mode"]) == ("timm", mode)]
        models = set(sorted({row["model"] for row in group}, key=rank.get)[:count])
        kept += [row for row in group if row["model"] in models]
    return sorted(kept, key=lambda row: (rank.get(row["model"], -1), row["model"]))


def _is_usable(row: dict[str, str]) -> bool:
    if row["source"] == "timm":  # older inference rows add little but traces
        recent = row["mode"] == "train" or row["torch_version"] >= "2.4"
        return recent and not row["notes"].startswith("name not in timm")
    if row["source"] == "neusight":  # a training row's parts are listed beside their sum
        return row["metric"] == ("forward_backward" if row["mode"] == "train" else "forward")
    return "nf4" not in row["precision"]  # bitsandbytes has kernels of its own


def _ranks(models: set[str]) -> dict[str, float]:
    """An order whose every beginning holds each family in proportion to its size."""
    families = defaultdict(list)
    for model in sorted(models):
        families[_design(model)].append(model)
    rng, rank = random.Random(SEED), {}
    for members in families.values():
        rng.shuffle(members)
        offset = rng.random()
        rank |= {model: (i + offset) / len(members) for i, model in enumerate(members)}
    return rank


def settings(row: dict[str, str]) -> str:
    """All that a trace depends on. The cards of one source choose the same kernels."""
    return json.dumps({key: row[key] for key in _SETTINGS})


def trace_path(row: dict[str, str]) -> Path:
    return CACHE / f"{hashlib.sha256(settings(row).encode()).hexdigest()[:16]}.pickle.gz"


def save_trace(path: Path, trace: Trace | str) -> None:
    """A string says why there is no trace."""
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(gzip.compress(pickle.dumps(trace), 1))
    partial.replace(path)


def load_trace(path: Path) -> Trace | str:
    return pickle.loads(gzip.decompress(path.read_bytes())) if path.exists() else "not traced"


def trace_missing(rows: list[dict[str, str]]) -> None:
    """In another process, since the virtual GPU changes torch for good."""
    if not all(trace_path(row).exists() for row in rows):
        subprocess.run([sys.executable, Path(__file__).with_name("time_trace.py")], check=True)
