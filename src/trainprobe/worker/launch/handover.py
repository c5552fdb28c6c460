"""Commands such as `trl sft` only start another program. That one is run here, and watched."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from trainprobe.errors import UsageError
from trainprobe.records.trial import Launcher, Target
from trainprobe.when_imported import when_imported
from trainprobe.worker.launch import launchers, words
from trainprobe.worker.launch.launchers import Start, Started


@contextmanager
def catching_starts() -> Iterator[None]:
    """Within it, starting a launcher or a Python file raises Started."""
    popen: Any = subprocess.Popen.__init__
    execs = {name: getattr(os, name) for name in ("execv", "execve", "execvp", "execvpe")}

    def init(self: Any, args: Any, *more: Any, **options: Any) -> None:
        _raise_if_program(args, options.get("env"))
        popen(self, args, *more, **options)

    def replacing(original: Any) -> Any:
        def execute(path: Any, args: Any, *env: Any) -> None:
            _raise_if_program(args, *env)
            original(path, args, *env)

        return execute

    def torchrun(args: Any) -> NoReturn:
        raise Started(launchers.from_torchrun(args))

    when_imported("torch.distributed.run", lambda module: setattr(module, "run", torchrun))
    when_imported("accelerate.commands.launch", launchers.stop_accelerate)
    subprocess.Popen.__init__ = init  # type: ignore[method-assign]
    vars(os).update({name: replacing(original) for name, original in execs.items()})
    try:
        yield
    finally:
        subprocess.Popen.__init__ = popen  # type: ignore[method-assign]
        vars(os).update(execs)


def take_over(command: Target, start: Start) -> Target:
    """The program that the command was about to start, with its variables now in force."""
    here = int(os.environ.get("WORLD_SIZE", 0))
    size = (start.nproc or here or 1) * start.nodes
    if size != (here or 1):
        nodes = f" --nodes {start.nodes}" * (start.nodes > 1)
        raise UsageError(
            f"{command.name} starts {size} processes. Pass --nproc {size // start.nodes}{nodes}."
        )
    if start.ranked and not here:
        raise UsageError(f"{command.name} starts its program as a rank. Pass --nproc 1.")
    start.variables.pop("CUDA_VISIBLE_DEVICES", None)  # the trial has chosen its device
    os.environ.update(start.variables)
    program = words.classify(words.without_python(start.words)[1])
    return replace(program, launcher=Launcher((), rank_flag=start.rank_flag))


def _raise_if_program(args: Any, env: Any = None) -> None:
    try:
        line = shlex.split(args) if isinstance(args, str) else [os.fsdecode(arg) for arg in args]
    except (TypeError, ValueError):  # a lone path, or a line that only a shell can read
        return
    rest = words.without_python(line)[1]
    if named := launchers.named_launcher(rest):
        os.environ.update(env or {})
        raise Started(launchers.read(*named))
    if rest and words.is_python(line[0]) and rest[0].endswith(".py"):
        raise Started(Start(rest, ranked=False, variables=dict(env or {})))
