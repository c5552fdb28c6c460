"""Defaults for options, from [tool.trainprobe] in the nearest pyproject.toml."""

import os
import re
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from trainprobe.errors import UsageError
from trainprobe.records.wording import nearest
from trainprobe.userfiles import read_toml

_RIVALS = {"gpu": "device", "device": "gpu"}  # one that is typed overrides the other's default
_NEVER = {"force"}


class WithDefaults(TyperCommand):
    """A command whose options, when not typed, are looked up in the project's settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse once to see what was typed, and again with the defaults in front."""
        rest = super().parse_args(ctx, list(args))
        self._path = _project_file(Path.cwd())
        self._applied: dict[str, Any] = {}
        if self._path is None:
            return rest
        table = _for_command(ctx, self._path)
        typed = {n for n in ctx.params if ctx.get_parameter_source(n).name == "COMMANDLINE"}
        for key, option in _options(self).items():
            if key in table and not typed & {option.name, _RIVALS.get(key)}:
                self._applied[key] = table[key]
                args = [*_words(option, table[key], self._path), *args]
        ctx.params.clear()
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # typer's own error, whose class moves between releases
            message = getattr(error, "format_message", error.__str__)()
            raise UsageError(f"{self._path}: {message}") from None

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            keys = [key for key, value in self._applied.items() if _mentions(error, key, value)]
            if not keys:
                raise
            raise UsageError(f"{error} ({' and '.join(keys)} is set in {self._path})") from None


def _mentions(error: UsageError, key: str, value: Any) -> bool:
    words = [str(item) for item in (value if isinstance(value, list) else [value])]
    pattern = "|".join(map(re.escape, [f"--{key.replace('_', '-')}", *words]))
    return re.search(rf"(?<![\w-])({pattern})(?![\w-])", str(error)) is not None


def _project_file(folder: Path) -> Path | None:
    """The project's own file, if it mentions trainprobe. Another tool's mistakes are not ours."""
    for candidate in (each / "pyproject.toml" for each in (folder, *folder.parents)):
        if os.path.isfile(candidate) and os.access(candidate, os.R_OK):
            text = candidate.read_bytes().replace(b"\0", b"").lower()
            return candidate if b"trainprobe" in text else None
    return None


def _options(command: Any) -> dict[str, Any]:
    flags = ((p.opts[0], p) for p in command.params if p.opts[0].startswith("--"))
    found = {flag[2:].replace("-", "_"): option for flag, option in flags}
    return {key: option for key, option in found.items() if key not in _NEVER}


def _for_command(ctx: Any, path: Path) -> dict[str, Any]:
    """The shared keys, overridden by the command's own table. Every key is checked."""
    commands = {name: _options(each) for name, each in ctx.parent.command.commands.items()}
    table = read_toml(path, ("tool", "trainprobe"))
    own = {name: table.pop(name) for name in commands if isinstance(table.get(name), dict)}
    _check_keys(table, {key for options in commands.values() for key in options}, "", path)
    for name, settings in own.items():
        _check_keys(settings, set(commands[name]), f".{name}", path)
    chosen = own.get(ctx.info_name, {})
    return {key: value for key, value in table.items() if _RIVALS.get(key) not in chosen} | chosen


def _check_keys(table: dict[str, Any], known: set[str], suffix: str, path: Path) -> None:
    for key in table.keys() - known:
        hint = nearest(key, known).replace("_", "-") or " Keys are option names."
        raise UsageError(f"{path}: [tool.trainprobe{suffix}] has no key {key!r}.{hint}")


def _words(option: Any, value: Any, path: Path) -> list[str]:
    """The value as it would be typed. A list repeats the option, or joins with commas."""
    flag = option.opts[0]
    if isinstance(value, dict) or isinstance(value, bool) != option.is_flag:
        form = "true or false" if option.is_flag else "text, a number or a list, as it is typed"
        raise UsageError(f"{path}: {flag[2:]} must be {form}.")
    if option.is_flag:
        return [flag] if value else option.secondary_opts[:1]
    items = [str(item) for item in (value if isinstance(value, list) else [value])]
    return [f"{flag}={item}" for item in (items if option.multiple else [",".join(items)])]
