"""The one way into a command, for the Python API and the command line alike."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, get_args

from trainprobe.commands.options.setup import Alone, Where
from trainprobe.records.options import Options
from trainprobe.render.blocks import Answer as Verdict
from trainprobe.render.blocks import Block
from trainprobe.runner import progress
from trainprobe.runner.runner import Runner

Answer = TypeVar("Answer")

SHARED = {field.name: field for field in dataclasses.fields(Options)}
# Only for the commands that ask how much fits.
SIZING = (
    "memory",
    "values",
    "weights",
    "nproc",
    "nodes",
    "ranks",
    "network",
    "host_memory",
    "disk",
)


class Caller:
    """Whoever asked. Python waits for the result; the command line shows and writes as it goes."""

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        with Runner() as runner:
            yield runner

    def show(self, blocks: Iterable[Block]) -> None:
        """A part of the report. A command that shows one shows them all."""

    def preview(self, text: str) -> None:
        """One card's answer, while the others are still to come."""

    def wants(self, option: str) -> bool:
        """Whether it named a file for this option."""
        return False

    def write(self, option: str, content: str | bytes) -> None:
        """Into that file, if there is one."""


class _Cell(Caller):
    """A notebook shows progress, and each verdict as it is known, until the result comes."""

    _status: progress.CellStatus | None = None

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        self._status = status = progress.CellStatus()
        try:
            with (
                progress.lines(status.write, progress.NOTEBOOK_SECONDS) as say,
                Runner(say) as runner,
            ):
                yield runner
        finally:
            self._status = None
            status.close()

    def show(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if self._status and isinstance(block, Verdict):
                self.preview(block.word + block.text)

    def preview(self, text: str) -> None:
        if self._status:
            self._status.add(text)


def entry(
    without: Collection[str] = (),
) -> Callable[[Callable[..., Answer]], Callable[..., Answer]]:
    """Turn `function(caller, where, ...)` into a public one that takes the shared options."""
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=get_args(f.type)[0]
        )
        for name, f in SHARED.items()
        if name not in without
    ]

    kind = Alone if "nproc" in without else Where

    def publish(function: Callable[..., Answer]) -> Callable[..., Answer]:
        def public(*args: Any, _caller: Caller | None = None, **kwargs: Any) -> Answer:
            where = kind(**{p.name: kwargs.pop(p.name) for p in shared if p.name in kwargs})
            with _logging() if where.verbose else nullcontext():
                caller = _caller or (_Cell() if progress.is_notebook() else Caller())
                return function(caller, where, *args, **kwargs)

        own = inspect.signature(function)
        parameters = [*list(own.parameters.values())[2:], *shared]
        functools.update_wrapper(public, function)
        public.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        public.__annotations__ = {p.name: p.annotation for p in parameters}
        public.__annotations__["return"] = own.return_annotation
        return public

    return publish


@contextmanager
def _logging() -> Iterator[None]:
    """To standard error, and not a second time through the caller's own handlers."""
    log, handler = logging.getLogger("trainprobe"), logging.StreamHandler()
    level, propagate = log.level, log.propagate
    log.propagate = False
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
