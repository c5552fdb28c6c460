"""Reading a command line as a shell and Python would."""

import os
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target

FORMS = "train.py, -m package.train, train.ipynb, file.py:name or timm:resnet50"
_PYTHON = re.compile(r"python[\d.]*(\.exe)?|py(\.exe)?")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SWITCHES = re.compile(r"-[bBEqsuOP]+")  # those of Python's that take no value
_AS_VARIABLES = {"O": "PYTHONOPTIMIZE", "P": "PYTHONSAFEPATH"}


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The leading NAME=value words, and the rest."""
    rest = list(words[1:] if words and words[0] in ("--", "env") else words)
    variables = {}
    while rest and (match := _VARIABLE.fullmatch(rest[0])) and not os.path.isfile(rest[0]):
        variables[match[1]] = match[2]
        del rest[0]
    return variables, rest


def is_python(word: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(word)) is not None


def without_python(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that stand for Python's own options, and what it is told to run."""
    if not words or not is_python(words[0]):
        return {}, list(words)
    rest, letters = list(words[1:]), ""
    while rest and (_SWITCHES.fullmatch(rest[0]) or rest[0].startswith(("-W", "-X"))):
        letters += rest[0] if _SWITCHES.fullmatch(rest[0]) else ""
        del rest[: 2 if rest[0] in ("-W", "-X") else 1]
    counts = {name: letters.count(letter) for letter, name in _AS_VARIABLES.items()}
    return {name: str(count) for name, count in counts.items() if count}, rest


def classify(words: Sequence[str]) -> Target:
    """The kind of program that the first word names. Nothing is checked."""
    if not words or not words[0]:
        raise UsageError(f"Name a target, such as {FORMS}.")
    first, args = words[0], tuple(words[1:])
    if first == "-m":
        if not args:
            raise UsageError("-m needs the name of a module, as in -m package.train.")
        return Target("module", args[0], args[1:])
    if first.startswith("-m"):
        return Target("module", first[2:], args)
    if first.startswith("-"):
        raise UsageError(f"Unknown option {first}. After the options comes a target: {FORMS}.")
    if not os.path.isfile(first):
        if re.search(r"^\w\w+:|\.py:", first):
            return Target("job", first, args)
        if console_script(first):
            return Target("command", first, args)
        if path := _python_on_path(first):
            return Target("script", path, args)
    return Target("notebook" if first.lower().endswith(".ipynb") else "script", first, args)


def console_script(name: str) -> EntryPoint | None:
    """The function behind a command that an installed package provides."""
    return next(iter(entry_points(group="console_scripts", name=name)), None)


def _python_on_path(name: str) -> str | None:
    path = shutil.which(name)
    if path is None or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        return path if re.match(rb"#!.*python", file.readline(256)) else None
