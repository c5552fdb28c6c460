"""`%%trainprobe fit --gpu t4` runs a cell, and `%trainprobe fit train.py` a file."""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from trainprobe.commands.report.command import report
from trainprobe.runner.progress import OPENING, CellStatus, is_notebook


def register(shell: Any) -> None:
    from IPython.core.error import UsageError
    from IPython.core.magic import no_var_expand

    @no_var_expand  # {batch} is ours
    def trainprobe(line: str, cell: str | None = None) -> Any:
        """Run a trainprobe command on this cell. Arguments for the cell follow `--`."""
        with tempfile.TemporaryDirectory(prefix="trainprobe-cell-") as folder:
            result = Path(folder, "result.json")
            words = shlex.split(line)
            status, printed, said = _run(_command(words, cell, result))
            if status == 2 or (status and not printed.strip()):
                raise UsageError(said.strip())
            print(said, end="", file=sys.stderr)  # from --show-output and --verbose
            if result.exists() and words[0] != "gpus":
                return report(result)
            print(printed.rstrip())  # a listing, --help, or a result that went to the user's file
            return None

    shell.register_magic_function(trainprobe, "line_cell")


def _command(words: list[str], cell: str | None, result: Path) -> list[str]:
    command = [*words[:1], "--json", str(result)]
    if cell is None:
        return command + words[1:]
    split = words.index("--") if "--" in words else len(words)
    script = result.with_name("cell.py")
    # A blank first line keeps the numbers that the notebook shows.
    lines = ["", *("" if line.startswith(("!", "%")) else line for line in cell.splitlines())]
    script.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return [*command, *words[1:split], str(script), *words[split + 1 :]]


def _run(words: list[str]) -> tuple[int, str, str]:
    """In a process of its own, where the cell can import the modules beside the notebook."""
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}
    environment.pop("FORCE_COLOR", None)  # a kernel sets it, but these lines are read as plain text
    process = subprocess.Popen(
        [sys.executable, "-m", "trainprobe", *words],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )
    assert process.stdout and process.stderr
    with process, _status() as status, ThreadPoolExecutor(1) as pool:
        try:
            printed = pool.submit(_report, process.stdout, status)
            said = _messages(process.stderr, status)
            return process.wait(), printed.result(), said
        except KeyboardInterrupt:
            process.terminate()  # it cleans up after itself
            raise


def _status() -> AbstractContextManager[CellStatus | None]:
    return closing(CellStatus()) if is_notebook() else nullcontext()


def _report(stream: IO[str], status: CellStatus | None) -> str:
    """A report begins with its verdicts, which come one by one and end at a blank line."""
    verdicts = []
    for line in takewhile(str.strip, stream):
        verdicts.append(line)
        if status:
            status.add(line.rstrip())
    return "".join([*verdicts, "\n", stream.read()])


def _messages(stream: IO[str], status: CellStatus | None) -> str:
    said = []
    for line in stream:
        if not line.startswith(OPENING):
            said.append(line)
        elif status:
            status.write(line.rstrip())
        else:
            print(line, end="", file=sys.stderr)
    return "".join(said)
