"""The one reader for files that users write, however their editor saved them."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainprobe.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: str | os.PathLike[str], table: Sequence[str] = ()) -> dict[str, Any]:
    """The contents of a TOML file, with keys in lower case and `_` for `-`.

    `table`, such as ("tool", "trainprobe"), selects one table and leaves the keys of the others
    unchecked; the result is empty if the file does not have it.
    """
    text = read_text(path)
    try:
        data = _parse(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_quote_line(text, error)}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a settings file.") from None
    found = [data]
    for name in table:  # [Tool.trainprobe] may stand beside [tool.ruff]
        found = [item for each in found for key, item in each.items() if _plain_key(key) == name]
        if not all(isinstance(item, dict) for item in found):
            raise UsageError(f"{path}: {name} must be a table, as in [{'.'.join(table)}].")
    if len(found) > 1:
        raise UsageError(f"{path} has [{'.'.join(table)}] in two spellings. Merge them.")
    return _normalise(found[0], path) if found else {}


def read_json(path: str | os.PathLike[str]) -> Any:
    """The contents of a JSON file, with keys in lower case and `_` for `-`."""

    def pairs(items: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in items:
            if table.setdefault(key, value) is not value:
                raise UsageError(f"{path} gives {key!r} twice in one object. Remove one.")
        return _plain_keys(table, path)

    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return json.loads(text, object_pairs_hook=pairs)
    except ValueError as error:
        line = text.split("\n")[getattr(error, "lineno", 1) - 1].strip()
        hint = f"Check {line[:80]!r}; JSON has no comments, fences or trailing commas."
        cause = f"{error}. {hint}" if text.strip() else "it is empty."
        raise UsageError(f"{path} is not valid JSON: {cause}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read.") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # text pasted from a web page is spaced with no-break spaces
        return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))


def read_text(
    path: str | os.PathLike[str], what: str = "a settings file", most_mib: int = 1
) -> str:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            raw = file.read((most_mib << 20) + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {reason}. Check the path.") from None
    if len(raw) > most_mib << 20:
        raise UsageError(f"{path} is over {most_mib} MiB, too large for {what}. Check the path.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def _quote_line(text: str, error: ValueError) -> str:
    """The line that the parser stopped at, which shows the key."""
    match = re.search(r"at line (\d+)", str(error))
    lines = text.split("\n") if match else text.rstrip().split("\n")
    line = lines[int(match[1]) - 1 if match else -1].strip()
    hint = "; text needs straight quotes around it" if "=" in line else ""
    return f". Check {line[:80]!r}{hint}."


def _plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _plain_keys(table: dict[str, Any], path: object) -> dict[str, Any]:
    spellings: dict[str, str] = {}
    for key in table:
        first = spellings.setdefault(_plain_key(key), key)
        if first != key:
            raise UsageError(f"{path}: {first!r} and {key!r} are the same key. Remove one.")
    return {plain: table[key] for plain, key in spellings.items()}


def _normalise(value: Any, path: object) -> Any:
    if isinstance(value, dict):
        return {key: _normalise(item, path) for key, item in _plain_keys(value, path).items()}
    if isinstance(value, list):
        return [_normalise(item, path) for item in value]
    return value
