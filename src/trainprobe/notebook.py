"""`%%trainprobe fit --gpu t4` runs a cell, and `%trainprobe fit train.py` a file."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trainprobe.commands.report.command import report
from trainprobe.runner.progress import OPENING


def register(shell: Any) -> None:
    from IPython.core.error import UsageError
    from IPython.core.magic import no_var_expand

    @no_var_expand  # {batch} is ours
    def trainprobe(line: str, cell: str | None = None) -> Any:
        """Run a trainprobe command on this cell. Arguments for the cell follow `--`."""
        with tempfile.TemporaryDirectory(prefix="trainprobe-cell-") as folder:
            result = Path(folder, "result.json")
            output = _run(_command(shlex.split(line), cell, result))
            if not result.exists():
                raise UsageError(output.strip())
            return report(result)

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


def _run(words: list[str]) -> str:
    """In a process of its own, where the cell can import the modules beside the notebook."""
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-m", "trainprobe", *words],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if line.startswith(OPENING):
                    print(line, end="", file=sys.stderr)
                else:
                    said += line
            return said
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)  # it cleans up after itself
            raise
