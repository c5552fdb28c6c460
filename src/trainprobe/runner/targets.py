"""Turning the words after trainprobe's options into a Target, with every cheap check."""

import dataclasses
import difflib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from trainprobe.errors import UsageError
from trainprobe.records.changes import MARKS
from trainprobe.records.trial import Target
from trainprobe.worker.jobs.flags import parse_flags
from trainprobe.worker.launch import sources
from trainprobe.worker.launch.notebook import read_cells
from trainprobe.worker.launch.settings import check_settings

_FORMS = "train.py, -m package.train, train.ipynb, file.py:name or timm:resnet50"
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_HARMLESS_OPTIONS = ("-u", "-B")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "uv", "bash", "sh", "srun", "mpirun")


def parse_target(
    words: Sequence[str], settings: Sequence[str] | Mapping[str, object] = ()
) -> Target:
    """The target that the words name. Raises UsageError for whatever is wrong before a run."""
    target = _classify(_without_python([str(word) for word in words]))
    target = dataclasses.replace(target, settings=_parse_settings(settings))
    if target.kind == "job":
        _check_job(target)
    elif target.kind == "module":
        _check_module(target)
    else:
        _check_file(target.name)
    if target.kind == "notebook":
        read_cells(target.name)
    # A syntax error is the program's own failure, and its run reports it.
    if target.settings and (trees := sources.parse_target_source(target)) is not None:
        check_settings(target.settings, trees, target.name)
    return target


def command_line(target: Target) -> str:
    """The target as it would be typed after trainprobe's options."""
    settings = [word for item in target.settings.items() for word in ("--set", "=".join(item))]
    module = ["-m"] if target.kind == "module" else []
    return shlex.join([*settings, *module, target.name, *target.args])


def _without_python(words: list[str]) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if words and _PYTHON.fullmatch(os.path.basename(words[0])):
        words = words[1:]
        while words and words[0] in _HARMLESS_OPTIONS:
            words = words[1:]
    return words


def _classify(words: list[str]) -> Target:
    if not words or not words[0]:
        raise UsageError(f"Name a target, such as {_FORMS}.")
    first, *args = words
    if first == "-m":
        if not args:
            raise UsageError("-m needs the name of a module, as in -m package.train.")
        return Target("module", args[0], tuple(args[1:]))
    if first.startswith("-m"):
        return Target("module", first[2:], tuple(args))
    if first.startswith("-"):
        raise UsageError(f"Unknown option {first}. After the options comes a target: {_FORMS}.")
    if not os.path.isfile(first) and re.search(r"^\w\w+:|\.py:", first):
        return Target("job", first, tuple(args))
    return Target("notebook" if first.lower().endswith(".ipynb") else "script", first, tuple(args))


def _parse_settings(settings: Sequence[str] | Mapping[str, object]) -> dict[str, str]:
    if isinstance(settings, Mapping):
        settings = [f"{name}={value}" for name, value in settings.items()]
    parsed = {}
    for item in [settings] if isinstance(settings, str) else settings:
        name, equals, value = item.partition("=")
        if not equals or not name.strip().isidentifier():
            raise UsageError(f"--set {item}: write it as NAME=VALUE, as in --set BATCH=16.")
        parsed[name.strip()] = value
    return parsed


def _check_file(path: str) -> None:
    if os.path.isdir(path):
        inside = _programs(path)
        hint = f", such as {os.path.join(path, _nearest('train.py', inside, 0))}" if inside else ""
        raise UsageError(f"{path} is a folder. Name the script to run{hint}.")
    if not os.path.isfile(path):
        raise UsageError(f"No such file: {path}. {_advice(path)}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"Cannot read {path}. Check its permissions.")
    if path.endswith((".sh", ".bash", ".bat", ".ps1", ".sbatch", ".slurm")):
        raise UsageError(f"{path} is a shell script. Name the Python program that it starts.")


def _advice(missing: str) -> str:
    folder, name = os.path.split(missing)
    if missing in _LAUNCHERS:
        return f"Leave out the {missing} launcher and name the Python script itself."
    if near := _nearest(name, _programs(folder or ".")):
        return f"Did you mean {os.path.join(folder, near)}?"
    if " " in missing:
        return "Write the script and its arguments as separate words, without quotes."
    return f"A target looks like {_FORMS}."


def _programs(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith((".py", ".ipynb")))
    except (OSError, ValueError):
        return []


def _nearest(name: str, candidates: Sequence[str], cutoff: float = 0.7) -> str:
    return next(iter(difflib.get_close_matches(name, candidates, 1, cutoff)), "")


def _check_module(target: Target) -> None:
    name = target.name
    if name.endswith(".py") and os.path.isfile(name):
        raise UsageError(f"-m takes a module's name. To run the file {name}, leave out -m.")
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or (spec := sources.find_module(name)) is None:
        raise UsageError(f"No module named {name}. Run trainprobe where `python -m` finds it.")
    if spec.submodule_search_locations is not None and sources.main_file(target) is None:
        raise UsageError(f"{name} is a package without a __main__.py. Name a module inside it.")


def _check_job(target: Target) -> None:
    path, _, name = target.name.rpartition(":")
    if library := sources.job_library(target):
        if target.name == f"{library}:":
            raise UsageError(f"Name a model after {library}:, as in timm:resnet50.")
        if target.settings:
            raise UsageError(f"{target.name} has no constants to --set. Give it flags after it.")
    elif path.endswith(".py"):
        _check_file(path)
        if not name.isidentifier():
            raise UsageError(f"{target.name}: name the Job after the colon, as in {path}:job.")
    else:
        raise UsageError(
            f"Unknown kind of target: {target.name}. "
            "Before the colon comes torchvision, timm, hf or a .py file."
        )
    if not any(mark in word for word in target.args for mark in MARKS):
        parse_flags(target.args, target.name)
