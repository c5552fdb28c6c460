"""Reading a Jupyter notebook as plain Python, one source per code cell."""

import ast
import io
import json
import os
import re
import textwrap
import tokenize
from dataclasses import dataclass, field

from trainprobe.errors import UsageError

_HELPERS = "__import__('trainprobe.worker.launch.magics', fromlist=['_'])"
_APPLIED = {"env": "putenv", "set_env": "putenv", "cd": "chdir"}
_WRAPPERS = ("%%time", "%%capture")  # cell magics whose body is Python that runs once
_MAGIC = re.compile(r"(?P<indent>\s*)(?:(?P<names>[\w.,\s]+?)\s*=\s*)?(?P<magic>(?:!|%\w).*)")
_HELP = re.compile(r"\s*(\?.*|[\w.*]+\?\??)\s*")
_BARE = re.compile(r"(pip|conda|cd|ls|env|mkdir|rm|cp|mv|cat)\s+[^\s=(].*")
_SHOWN = 5


@dataclass
class Cell:
    filename: str  # "train.ipynb, cell 3", counting code cells from 1
    original: str
    source: str  # Python, line for line with the original
    skipped: list[str] = field(default_factory=list)


def read_cells(path: str) -> list[Cell]:
    """The notebook's code cells. Raises UsageError if it is not a Python notebook."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            notebook = json.load(file)
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        texts = [
            "".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as a notebook: {error}. Save it again.") from None
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"{path} is not a version 4 notebook. Save it from Jupyter.") from None
    if not str(language).lower().startswith("python"):
        raise UsageError(f"{path} is written in {language}. Give a Python notebook.")
    if not texts:
        raise UsageError(f"{path} has no code cells. Give the notebook that trains.")
    name = os.path.basename(path)
    return [_translate(f"{name}, cell {number}", text) for number, text in enumerate(texts, 1)]


def describe_skipped(cells: list[Cell]) -> list[str]:
    """The assumption to report, if any of the cells had lines that were left out."""
    lines = [
        f"`{line if len(line) <= 50 else line[:47] + '...'}` ({cell.filename.rpartition(', ')[2]})"
        for cell in cells
        for line in cell.skipped
    ]
    if not lines:
        return []
    more = f" and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return [f"Shell lines and magics were skipped: {', '.join(lines[:_SHOWN])}{more}."]


def _translate(filename: str, original: str) -> Cell:
    cell = Cell(filename, original, "")
    lines = re.split(r"\r?\n", original)
    for index, line in enumerate(lines):
        if line.lstrip().startswith("%%"):
            if line.split()[0] not in _WRAPPERS:
                cell.skipped.append(line.strip())
                return cell
            lines[index] = ""
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    text = "\n".join(lines)
    cell.source = text if _parses(text) else _without_magics(textwrap.dedent(text), cell.skipped)
    return cell


def _without_magics(text: str, skipped: list[str]) -> str:
    done: list[str] = []
    lines = iter(text.split("\n"))
    for line in lines:
        if _BARE.fullmatch(line) and not _parses(line) and _between_statements(done):
            line = "%" + line
        if not (_MAGIC.fullmatch(line) or _HELP.fullmatch(line)) or not _between_statements(done):
            done.append(line)
            continue
        joined = 0
        while line.endswith("\\"):
            line = line[:-1] + next(lines, "")
            joined += 1
        done += [_as_python(line, skipped), *[""] * joined]
    return "\n".join(done)


def _as_python(line: str, skipped: list[str]) -> str:
    match = _MAGIC.fullmatch(line)
    if match is None:  # a request for help
        return line[: len(line) - len(line.lstrip())] + "pass"
    start = match["indent"] + (f"{match['names']} = " if match["names"] else "")
    name, _, rest = match["magic"].partition(" ")
    rest = rest.strip()
    if name == "%time" and rest and _parses(rest):
        return start + rest
    if name.startswith("%") and name[1:] in _APPLIED:
        return f"{start}{_HELPERS}.{_APPLIED[name[1:]]}({rest!r}, globals())"
    skipped.append(line.strip())
    return start + ("[]" if match["names"] else "pass")


def _between_statements(lines: list[str]) -> bool:
    """False inside brackets or a string, where a line may begin with % or != and be Python."""
    text = "".join(line.lstrip() + "\n" for line in lines)
    try:
        list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _parses(source: str) -> bool:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return True
