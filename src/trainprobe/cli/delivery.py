"""Gets a result to the user: progress while they wait, then the terminal and files."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console, RenderableType
from rich.status import Status
from rich.text import Text

from trainprobe.data.results import Result
from trainprobe.errors import UsageError
from trainprobe.trials.runner import Runner


@dataclass
class Delivery:
    """Checks its destinations when it is made, before any expensive work."""

    json: str | None = None
    show_output: bool = False

    def __post_init__(self) -> None:
        check_writable("--json", self.json)
        # Standard output holds one document, so the terminal's report gives way to it.
        self.console = Console(stderr=self.json == "-", highlight=False, emoji=False)
        self._status: Status | None = None

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        errors = Console(stderr=True)
        echo = _echo if self.show_output else None
        if self.show_output or not errors.is_terminal:
            with Runner(echo=echo) as runner:
                yield runner
            return
        with (
            errors.status("starting") as status,
            Runner(lambda text: status.update(Text(text))) as runner,
        ):
            self._status = status
            yield runner
        self._status = None

    def show(self, report: RenderableType) -> None:
        if self._status is not None:  # the spinner would be left in the middle of the report
            self._status.stop()
        self.console.print(report)
        if self._status is not None:
            self._status.start()

    def finish(self, result: Result) -> NoReturn:
        """Write the files that were asked for, and exit with the result's status."""
        write(self.json, result.to_json())
        raise typer.Exit(result.exit_status)


def check_writable(option: str, destination: str | None) -> None:
    if destination in (None, "-"):
        return
    path = Path(str(destination))
    if path.is_dir():
        raise UsageError(f"{option} {destination} is a folder. Name a file.")
    if path.suffix in (".py", ".ipynb"):
        raise UsageError(f"{option} would overwrite {destination}. Name a file for the result.")
    if not path.parent.is_dir():
        raise UsageError(f"{option} {destination}: there is no folder {path.parent}. Create it.")
    try:  # only trying tells: permissions say nothing about root or a read-only mount
        existed = os.path.lexists(path)
        if not existed or path.is_file():
            path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"{option}: cannot write {destination} ({error.strerror}).") from None


def write(destination: str | None, text: str) -> None:
    if destination == "-":
        sys.stdout.write(text)
    elif destination is not None:
        try:
            Path(destination).write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise UsageError(f"Cannot write {destination} ({error.strerror}).") from None


def _echo(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
