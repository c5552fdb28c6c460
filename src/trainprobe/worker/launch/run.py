"""Running a target as the main program of this process."""

import __future__

import ast
import builtins
import contextlib
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, Literal

from trainprobe.errors import UsageError
from trainprobe.records.record import Record
from trainprobe.records.trial import Target
from trainprobe.worker.launch import handover, magics, platforms
from trainprobe.worker.launch.blame import causes, failure, is_about_values, our_bug
from trainprobe.worker.launch.frames import first_line, format_traceback, is_own_file
from trainprobe.worker.launch.imports import (
    Transform,
    compile_source,
    set_project_folder,
    transform_imports,
)
from trainprobe.worker.launch.launchers import Started
from trainprobe.worker.launch.notebook import describe_skipped, read_cells
from trainprobe.worker.launch.settings import for_each_cell
from trainprobe.worker.launch.shutdown import Shutdown
from trainprobe.worker.launch.sources import parse_target_source, project_folder
from trainprobe.worker.launch.spawn import carry_settings
from trainprobe.worker.launch.words import console_script
from trainprobe.worker.protect import mounts


@dataclass
class Outcome:
    """How the program ended."""

    ending: Literal["finished", "raised", "exited"] = "finished"
    detail: str = ""
    traceback: str = ""
    error: BaseException | None = None  # the SystemExit, when it exited
    assumptions: list[str] = field(default_factory=list)

    def record(self) -> Record[Any]:
        if self.error is None:
            return Record()
        if bug := our_bug(self.error):
            return failure(bug)
        record: Record[Any] = Record(self.ending, self.detail, self.traceback)
        record.is_about_values = is_about_values(self.error)
        if self.ending == "exited":
            record.status = _status(self.error)
        else:
            record.whole_traceback = "".join(traceback.format_exception(self.error))
        return record


def run_target(
    target: Target,
    *,
    transform: Transform | None = None,
    device: str = "cpu",
    job_main: Callable[[Target, str], None] | None = None,
) -> Outcome:
    """Run the target to its end. It keeps `__main__`, sys.argv and sys.path afterwards.

    `transform(tree, filename)` rewrites the main program and the user's own modules.
    `device` is where a job runs, and `job_main` replaces its built-in loop.
    UsageError passes through.
    """
    pid = os.getpid()
    sys.dont_write_bytecode = True
    if transform is not None:
        transform_imports(transform)
    if target.settings and target.kind in ("script", "module"):
        carry_settings(target.settings)
    shutdown = Shutdown()
    outcome = Outcome()
    try:
        if target.kind == "job":
            _run_job(target, device, job_main)
        else:
            _run_program(target, transform)
    except UsageError:
        raise
    except SystemExit as request:
        outcome = _exited(request)
    except BaseException as error:
        outcome = _raised(error)
    shutdown.run(failed=outcome.ending != "finished")
    if os.getpid() != pid:  # the program forked, and this copy must not return into the task
        os.write(2, outcome.traceback.encode(errors="replace"))
        os._exit(_status(outcome.error))
    outcome.assumptions = launch_assumptions(target)
    return outcome


def launch_assumptions(target: Target) -> list[str]:
    """How the launch differs from the real one. A task that stops the program early asks here."""
    if target.kind != "notebook":
        return []
    if target.name not in _skipped:
        _skipped[target.name] = describe_skipped(read_cells(target.name))
    return list(_skipped[target.name])


_skipped: dict[str, list[str]] = {}  # by notebook, as the run leaves the folder that names it


def _new_main(**attributes: Any) -> dict[str, Any]:
    """Install `__main__` for good: pickle finds the script's classes there, even at exit."""
    main = ModuleType("__main__")
    vars(main).update(attributes, __builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return vars(main)


def _run_program(target: Target, transform: Transform | None) -> None:
    if target.launcher and target.launcher.rank_flag:
        rank = f"{target.launcher.rank_flag}={os.environ.get('LOCAL_RANK', 0)}"
        target = replace(target, args=(rank, *target.args))
    platforms.provide(parse_target_source(target) or [])
    ways = {"module": _run_module, "notebook": _run_notebook, "command": _run_command}
    ways.get(target.kind, _run_script)(target, transform)


def _run_command(target: Target, transform: Transform | None) -> None:
    entry = console_script(target.name)
    if entry is None:
        raise UsageError(f"No installed package provides {target.name}. Name the script itself.")
    sys.argv[:] = [target.name, *target.args]
    _new_main()
    try:
        with handover.catching_starts():
            sys.exit(entry.load()())
    except Started as started:
        program = handover.take_over(target, started.start)
    _run_program(program, transform)


def _run_script(target: Target, transform: Transform | None) -> None:
    path = os.path.join(os.getcwd(), target.name)
    loader = SourceFileLoader("__main__", path)
    sys.argv[:] = [target.name, *target.args]
    set_project_folder(project_folder(target))
    namespace = _new_main(__file__=path, __cached__=None, __loader__=loader)
    exec(compile_source(loader.get_data(path), path, target.settings, transform), namespace)


def _run_module(target: Target, transform: Transform | None) -> None:
    sys.argv[:] = ["-m", *target.args]
    set_project_folder(os.getcwd())
    namespace = _new_main()
    spec = _main_spec(target.name)
    loader: Any = spec.loader
    path = sys.argv[0] = spec.origin or target.name
    namespace.update(__file__=path, __cached__=spec.cached, __loader__=loader)
    namespace.update(__package__=spec.parent, __spec__=spec)
    source = loader.get_source(spec.name)
    if source is None:
        exec(loader.get_code(spec.name), namespace)
    else:
        exec(compile_source(source, path, target.settings, transform), namespace)


def _main_spec(name: str) -> ModuleSpec:
    """Find the module, importing its packages. A failure inside them is the program's own."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise UsageError(f"No module named {name}. Run trainprobe where `python -m` finds it.")
    return spec if spec.submodule_search_locations is None else _main_spec(f"{name}.__main__")


def _run_notebook(target: Target, transform: Transform | None) -> None:
    cells = read_cells(target.name)
    _skipped[target.name] = describe_skipped(cells)
    trees = parse_target_source(target) if target.settings else None
    settings = (
        for_each_cell(target.settings, trees) if trees else [{**target.settings}] * len(cells)
    )
    sys.argv[:] = [target.name, *target.args]
    os.chdir(project_folder(target))  # as Jupyter does
    set_project_folder("")
    vars(builtins).setdefault("display", magics.display)
    namespace = _new_main()
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for cell, own in zip(cells, settings, strict=True):
        lines = [line + "\n" for line in cell.original.split("\n")]
        linecache.cache[cell.filename] = (len(cell.original), None, lines, cell.filename)
        code = compile_source(cell.source, cell.filename, own, transform, flags)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        result = eval(code, namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            importlib.import_module("asyncio").run(result)


def _run_job(target: Target, device: str, main: Callable[[Target, str], None] | None) -> None:
    from trainprobe.worker.jobs import loop  # imports torch

    sys.argv[:] = [target.name]
    (main or loop.main)(target, device)


def _status(error: BaseException | None) -> int:
    if not isinstance(error, SystemExit):
        return 0 if error is None else 1
    return error.code if isinstance(error.code, int) else int(error.code is not None)


def _exited(request: SystemExit) -> Outcome:
    status = _status(request)
    if status == 0:
        return Outcome()
    detail = f"The program exited with status {int(status)}"
    if isinstance(request.code, int):
        return Outcome("exited", f"{detail}.", error=request)
    print(request.code, file=sys.stderr)
    return Outcome("exited", f"{detail}: {request.code}", error=request)


def _raised(error: BaseException) -> Outcome:
    text = format_traceback(error)
    if sys.excepthook is not sys.__excepthook__:  # the default would only repeat the report
        frames = error.__traceback__
        while frames is not None and is_own_file(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        with contextlib.suppress(BaseException):
            sys.excepthook(type(error), error.with_traceback(frames), frames)
    message = ""
    with contextlib.suppress(Exception):
        message = first_line(error)
    detail = f"The program raised {type(error).__name__}" + (f": {message}" if message else ".")
    with contextlib.suppress(Exception):
        if hint := mounts.suggestion(causes(error)):
            detail = f"{detail.rstrip('.')}.{hint}"
    return Outcome("raised", detail, text, error)
