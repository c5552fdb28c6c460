"""The options that the commands share, each declared once.

A field of `Options` becomes a flag of every command that runs a target, a keyword of its function
and a key of pyproject.toml. Trials carry the values, so a worker reads them from `trial.options`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from trainprobe.errors import UsageError
from trainprobe.units import Counts, parse_duration, parse_size

Settings = Mapping[str, object] | Sequence[str]


@dataclass(frozen=True)
class Typed:
    """How an option is written on the command line."""

    metavar: str | None
    help: str
    default: Any = None
    kind: Any = str  # list[str] for one that may be repeated
    flag: str | None = None  # where it is not the parameter's name
    after: str | None = None  # the shared option that a command's own follows in --help
    file: Literal["read", "written"] | None = None  # only the command line has written ones


def switch(flag: str, help: str, after: str | None = None) -> Typed:
    """One that starts with --no- turns its parameter off."""
    return Typed(None, help, False, bool, flag, after)


@dataclass(frozen=True)
class Options:
    """As the user gave them. Raises UsageError."""

    gpu: Annotated[
        str | Sequence[str] | None,
        Typed("NAME[,NAME]", "Simulate these cards (see `gpus`), or one from a file."),
    ] = None
    device: Annotated[str | None, Typed("NAME", "Measure on cuda, cuda:N, mps, xpu or cpu.")] = None
    memory: Annotated[str | int | None, Typed("SIZE", "Take the memory to be this, as 16GiB.")] = (
        None
    )
    set: Annotated[
        Settings, Typed("NAME=VALUE", "Replace a top-level constant of the script.", kind=list[str])
    ] = ()
    values: Annotated[
        str, Typed("fast|real", "real computes every value on the CPU: slow and exact.", "fast")
    ] = "fast"
    weights: Annotated[
        bool, switch("--no-weights", "Do not download or read pretrained weights.")
    ] = True
    nproc: Annotated[
        Counts, Typed("N[,N]", "Run as torchrun would, with N ranks on a machine.")
    ] = None
    nodes: Annotated[int | str, Typed("N", "The number of machines, with --nproc.", "1")] = 1
    ranks: Annotated[Counts, Typed("N[,N]|all", "Simulate these ranks as well as rank 0.")] = None
    network: Annotated[
        str | None, Typed("RATE", "Each machine's link to the others, as 400Gbps.")
    ] = None
    timeout: Annotated[str | float, Typed("TIME", "Give up on one run after this long.", "10m")] = (
        600
    )
    thorough: Annotated[
        bool, switch("--thorough", "Run every iteration and read all the data, until --timeout.")
    ] = False
    strict: Annotated[bool, switch("--strict", "Exit with 3 if a yes is not complete.")] = False
    verbose: Annotated[
        bool, switch("--verbose", "Log each trial, and keep trainprobe's frames in tracebacks.")
    ] = False
    mount: Annotated[
        Sequence[str],
        Typed("PATH=FOLDER", "Show the program this folder at that path.", kind=list[str]),
    ] = ()
    host_memory: Annotated[
        str | int | None, Typed("SIZE", "The target machine's memory, as 29GiB.")
    ] = None
    disk: Annotated[str | int | None, Typed("SIZE", "The room for the program's files.")] = None

    def __post_init__(self) -> None:
        if self.gpu is not None and self.device is not None:
            raise UsageError("--gpu simulates and --device measures. Give one of them.")
        if self.values not in ("fast", "real"):
            raise UsageError(f"--values is fast or real, not {self.values!r}.")
        if self.memory_bytes == 0:
            raise UsageError("--memory must be more than zero, as in --memory 16GiB.")
        if 0 in (self.host_bytes, self.disk_bytes):
            raise UsageError("--host-memory and --disk must be more than zero, as in 20GiB.")
        if not 0 < self.timeout_seconds < math.inf:
            raise UsageError("--timeout must be more than zero, as in --timeout 10m.")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_memory is None else parse_size(self.host_memory)

    @property
    def disk_bytes(self) -> int | None:
        return None if self.disk is None else parse_size(self.disk)

    @property
    def timeout_seconds(self) -> float:
        return parse_duration(self.timeout)
