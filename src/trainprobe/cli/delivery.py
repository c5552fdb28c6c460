"""Gets a result to the user: progress while they wait, then the terminal and files."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from trainprobe.commands.describe.result import Result
from trainprobe.commands.options.entry import Caller
from trainprobe.errors import UsageError
from trainprobe.render import terminal
from trainprobe.render.blocks import Block, Paragraph, literal, split
from trainprobe.runner import progress
from trainprobe.runner.runner import Runner


@dataclass
class Delivery(Caller):
    """Checks its destinations when it is made, before any expensive work."""

    writes: dict[str, str | None]  # files, by option
    reads: dict[str, str | None] = field(default_factory=dict)  # never to be overwritten
    show_output: bool = False
    verbose: bool = False
    details: bool = True

    def __post_init__(self) -> None:
        taken = {os.path.realpath(path): option for option, path in self.reads.items() if path}
        for option, destination in self.writes.items():
            if destination is not None:
                _check_writable(option, destination)
                place = destination if destination == "-" else os.path.realpath(destination)
                if (other := taken.setdefault(place, option)) != option:
                    raise UsageError(f"{other} and {option} both name {destination}. Change one.")
        # Standard output holds one document, so the terminal's report gives way to it.
        self._console = terminal.console(stderr="-" in taken)
        # On a terminal they are one, so that a report shown in mid-run goes above the spinner.
        is_shared = self._console.file.isatty()
        self._progress_console = self._console if is_shared else terminal.console(stderr=True)
        self._shown = self._has_more = False
        self._last: Block | None = None

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        console = self._progress_console
        if self.show_output or self.verbose:
            with Runner(echo=_echo if self.show_output else None) as runner:
                yield runner
            return
        # FORCE_COLOR makes rich take a log for a terminal, but a spinner would fill it.
        waiting = _spinner(console) if console.file.isatty() else progress.lines()
        with waiting as say, Runner(say) as runner:
            yield runner

    def show(self, blocks: Iterable[Block]) -> None:
        if not self.details:
            blocks, hidden = split(blocks)
            self._has_more |= bool(hidden)
        try:
            self._last = terminal.show(blocks, self._console, self._last)
        except (BrokenPipeError, SystemExit):  # newer releases of rich turn the one into the other
            # `head` has had enough, but the files and the exit status are still owed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._console.file.fileno())
        self._shown = True

    def preview(self, text: str) -> None:
        self._progress_console.print(Text(literal(text)))

    def wants(self, option: str) -> bool:
        return self.writes.get(option) is not None

    def write(self, option: str, content: str | bytes) -> None:
        destination = self.writes.get(option)
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        if destination == "-":
            sys.stdout.flush()
            sys.stdout.buffer.write(data)
        elif destination is not None:
            try:
                Path(destination).write_bytes(data)
            except OSError as error:
                raise UsageError(f"Cannot write {destination} ({error.strerror}).") from None

    def save(self, result: Result) -> None:
        """End the report, and write the files that were asked for."""
        if self._has_more:
            self.show([Paragraph("Add --details to see the rest of the report.")])
        for option, render in (
            ("--json", result.to_json),
            ("--html", result.to_html),
            ("--markdown", result.to_markdown),
        ):
            if self.wants(option):
                self.write(option, render())

    def finish(self, result: Result) -> NoReturn:
        """Show it, unless that has begun, save it, and exit with its status."""
        if not self._shown:
            self.show(result.blocks())
        self.save(result)
        raise typer.Exit(result.exit_status)


@contextmanager
def _spinner(console: Console) -> Iterator[Callable[[str], None]]:
    with console.status("starting") as status:
        yield lambda text: status.update(Text(literal(text)))


def _check_writable(option: str, destination: str) -> None:
    if destination == "-":
        return
    path = Path(destination)
    if path.is_dir():
        raise UsageError(f"{option} {destination} is a folder. Name a file.")
    if path.suffix in (".py", ".ipynb"):  # the option's value was forgotten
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


def _echo(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
