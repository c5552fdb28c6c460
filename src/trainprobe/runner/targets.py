"""Turning the words after trainprobe's options into a Target, with every cheap check."""

import dataclasses
import difflib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from trainprobe.errors import UsageError
from trainprobe.records.changes import MARKS
from trainprobe.records.trial import Launcher, Target
from trainprobe.records.world import World
from trainprobe.runner.environment import with_typed, worker_environment
from trainprobe.worker.jobs.flags import parse_flags
from trainprobe.worker.launch import launchers, sources
from trainprobe.worker.launch.notebook import read_cells
from trainprobe.worker.launch.settings import check_settings
from trainprobe.worker.launch.words import FORMS, classify, split_variables, without_python
from trainprobe.worker.processes import python_command

_WRAPPERS = ("uv", "poetry", "conda", "nohup", "bash", "sh", "srun", "mpirun")


def parse_target(
    words: Sequence[str], settings: Sequence[str] | Mapping[str, object] = ()
) -> Target:
    """The target that the words name. Raises UsageError for whatever is wrong before a run."""
    parsed = _parse_settings(settings)
    variables, rest = split_variables([str(word) for word in words])
    switches, rest = without_python(rest)
    launcher, rest = _launched(rest, variables)
    target = dataclasses.replace(
        classify(without_python(rest)[1]),
        settings=parsed,
        variables=variables | switches,
        launcher=launcher,
    )
    if target.kind == "job":
        _check_job(target)
    elif target.kind == "module":
        _check_module(target)
    elif target.kind == "command":
        _check_command(target)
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
    return _joined(settings, target, target.launcher.words if target.launcher else ())


def shell_line(target: Target, world: World | None) -> str:
    """The command that starts the real run of a script, a module or a command."""
    if target.launcher or target.kind == "command":
        return command_line(dataclasses.replace(target, settings={}))
    if world is None:
        return _joined([], target, ["python"])
    nodes = [f"--nnodes={world.nodes}"] * (world.nodes > 1)
    return _joined([], target, ["torchrun", f"--nproc-per-node={world.nproc}", *nodes])


def _joined(options: list[str], target: Target, launcher: Sequence[str]) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in target.variables.items()]
    module = ["-m"] * (target.kind == "module" and not target.launcher)
    words = [*launcher, *module, target.name, *target.args]
    return " ".join([*map(shlex.quote, options), *variables, *map(shlex.quote, words)])


def _launched(words: list[str], variables: dict[str, str]) -> tuple[Launcher | None, list[str]]:
    """The launcher that the words begin with, if any, and the program that it would start."""
    named = launchers.named_launcher(words)
    if named is None:
        return None, words
    done = subprocess.run(
        python_command(launchers.__name__, named[0], *named[1]),
        env=worker_environment(None, with_typed(variables)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"{named[0]} fails on this machine ({cause}). Check its installation.")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise UsageError(answer["error"])
    program = answer.pop("words")
    typed = words[: len(words) - len(program) + (program[0] == "-m")]
    python = ["python"] * (typed[0] == "-m")
    return Launcher((*python, *typed), **answer), program


def _parse_settings(settings: Sequence[str] | Mapping[str, object]) -> dict[str, str]:
    if isinstance(settings, Mapping):
        settings = [f"{name}={value}" for name, value in settings.items()]
    parsed = {}
    for item in [settings] if isinstance(settings, str) else settings:
        name, equals, value = item.partition("=")
        if not equals or not re.fullmatch(r"[^\W\d]\w*(\.[\w-]+)*", name.strip()):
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
    if missing in _WRAPPERS:
        return f"Leave out {missing}, and give the command that it starts."
    if near := _nearest(name, _programs(folder or ".")):
        return f"Did you mean {os.path.join(folder, near)}?"
    if " " in missing:
        return "Write the script and its arguments as separate words, without quotes."
    return f"A target looks like {FORMS}."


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
    spec = sources.find_module(name, target) if re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) else None
    if spec is None:
        raise UsageError(f"No module named {name}. Run trainprobe where `python -m` finds it.")
    if spec.submodule_search_locations is not None and sources.main_file(target) is None:
        raise UsageError(f"{name} is a package without a __main__.py. Name a module inside it.")


def _check_command(target: Target) -> None:
    if target.settings:
        raise UsageError(f"{target.name} has no constants to --set. Give it flags after it.")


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
