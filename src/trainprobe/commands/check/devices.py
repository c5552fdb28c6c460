"""Where `check` runs: the real accelerator, the CPU, or a virtual GPU that computes real values."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainprobe.commands.options.setup import Where
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpus
from trainprobe.gpu.catalogue.local import local_accelerator
from trainprobe.records.check_trials import Trained
from trainprobe.records.record import Record
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.launch import sources

_CARD = "a100-80gb"  # has native bf16 and every attention kernel
_DEVICE = re.compile(r"(?:.*=)?(cuda|mps)(:\S*)?")
_WANTS_MPS = re.compile(r"\bmps\b", re.IGNORECASE)
_WANTS_CUDA = re.compile(r"\b(cuda|gpus?|nvidia|nccl)\b", re.IGNORECASE)
_MOST_FILES = 200


def choose(target: Target, where: Where) -> Trial:
    """Raises UsageError."""
    given = where.gpu is not None or where.device is not None
    if not given:
        where = replace(where, device=local_accelerator() or "cpu")
    trials = where.trials(target)
    if len(trials) > 1:
        raise UsageError("check runs on one GPU. Give --gpu one name.")
    trial = replace(trials[0], values="real")
    if given or trial.device != "cpu" or target.kind == "job":
        return trial
    named = named_devices(target)
    return virtual(trial, "cuda" if "cuda" in named else "mps") if named else trial


def instead(trial: Trial[Any], record: Record[Trained]) -> Trial[Any] | None:
    """The trial to try next, if the program failed for want of another device."""
    if record.ending not in ("raised", "exited", "unsupported"):
        return None
    if record.findings and record.findings.concluded:
        return None
    text = record.detail + "".join(record.traceback.splitlines()[-3:])
    current = trial.disguise if trial.gpu else (trial.device or "").partition(":")[0]
    if current != "mps" and _WANTS_MPS.search(text):
        return virtual(trial, "mps")
    if current != "cuda" and _WANTS_CUDA.search(text):
        return virtual(trial, "cuda")
    if trial.gpu and record.ending == "unsupported":  # it may do without an accelerator
        return replace(trial, gpu=None, device="cpu", capped=True, disguise="cuda")
    return None


def title(trial: Trial[Any], found: str) -> str:
    if trial.gpu is None:
        return found or trial.device or ""
    return "virtual mps device" if trial.disguise == "mps" else f"virtual {trial.gpu.title}"


def assumptions(trial: Trial[Any]) -> list[str]:
    if trial.gpu is None:
        return []
    limit = "" if trial.capped else " It has no memory limit."
    return [
        f"It ran on a virtual GPU that answers to {trial.disguise} and computes real values on "
        f"the CPU, so times are the CPU's and a real device rounds differently.{limit}"
    ]


def named_devices(target: Target) -> set[str]:
    """Which of cuda and mps the arguments, the program or its own modules name."""
    words = [*target.args, *target.settings.values()]
    if any(word.rpartition("=")[2] == "cpu" for word in words):
        return set()
    if chosen := {match[1] for word in words if (match := _DEVICE.fullmatch(word))}:
        return chosen
    found = set()
    for tree in _own_trees(target):
        for node in ast.walk(tree):
            # torch.cuda.manual_seed() and the like are at home in programs for any device.
            called = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            text = node.value if isinstance(node, ast.Constant) else called
            if isinstance(text, str) and (match := _DEVICE.fullmatch(text)):
                found.add(match[1])
    return found


def asks_for_an_accelerator(target: Target) -> bool:
    """Whether the program takes whichever one there is, without naming it."""
    nodes = (node for tree in _own_trees(target) for node in ast.walk(tree))
    return any(getattr(node, "attr", "") == "current_accelerator" for node in nodes)


def virtual(trial: Trial[Any], disguise: str) -> Trial:
    card = find_gpus(_CARD)[0]
    return replace(trial, gpu=card, device=None, capped=False, disguise=disguise)


def _own_trees(target: Target) -> Iterator[ast.Module]:
    root = sources.project_folder(target)
    folder = os.path.dirname(sources.main_file(target) or "")
    pending = [(tree, folder) for tree in sources.parse_target_source(target) or []]
    seen: set[str] = set()
    while pending and len(seen) < _MOST_FILES:
        tree, folder = pending.pop()
        yield tree
        for path in {os.path.abspath(path) for path in _imported(tree, root, folder)} - seen:
            if parsed := sources.parse_file(path):
                seen.add(path)
                pending.append((parsed, os.path.dirname(path)))


def _imported(tree: ast.Module, root: str, folder: str) -> Iterator[str]:
    """The files that the imports could mean."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        base = os.path.join(folder, *[".."] * (level - 1)) if level else root
        for alias in node.names:
            path = base
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                path = os.path.join(path, part)
                yield from (f"{path}.py", os.path.join(path, "__init__.py"))
