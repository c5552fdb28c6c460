"""Modes: a precision with backend settings, as in bf16+channels-last."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainprobe.errors import UsageError
from trainprobe.records.wording import nearest

PRECISIONS = ("fp32", "default", "tf32", "fp16", "bf16", "fp16-true", "bf16-true")
SWITCHES = ("autotune", "channels-last", "compile")

_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_THREADS = re.compile(r"threads[-=:]?([1-9][0-9]{0,2})")


@dataclass(frozen=True)
class Mode:
    """Equal modes run the same way, however they were spelled."""

    name: str = field(default="fp32", compare=False)
    precision: str = "fp32"
    autotune: bool = False
    channels_last: bool = False
    compile: bool = False
    threads: int | None = None

    @property
    def matmul_tf32(self) -> bool:
        return self.precision == "tf32"

    @property
    def cudnn_tf32(self) -> bool:
        """torch allows it unless told otherwise, so only strict fp32 goes without."""
        return self.precision != "fp32"

    @property
    def narrow(self) -> str | None:
        """The 16-bit type that it computes in, if any."""
        return self.precision[:4] if self.precision[:4] in ("fp16", "bf16") else None

    @property
    def changes(self) -> int:
        """How many things it changes from strict fp32."""
        switches = (self.autotune, self.channels_last, self.compile, self.threads is not None)
        return (self.precision != "fp32") + sum(switches)


STRICT = Mode()


def parse_modes(names: str | Sequence[str]) -> tuple[Mode, ...]:
    """From "fp32,bf16+channels-last" or a list. A mode may be listed twice."""
    listed = names.split(",") if isinstance(names, str) else [str(name) for name in names]
    modes = tuple(parse_mode(name) for name in listed if name.strip())
    if not modes:
        raise UsageError("--modes is empty. List some, as in --modes fp32,bf16+channels-last.")
    return modes


def parse_mode(name: str) -> Mode:
    settings: dict[str, Any] = {}
    parts = []
    for typed in name.split("+"):
        part = "-".join(typed.lower().replace("_", " ").split())
        part = _SPELLINGS.get(part, part)
        key, value = _setting(part, name)
        if key in settings:
            raise UsageError(f"The mode {name!r} sets {key} twice. Separate modes with commas.")
        settings[key] = value
        parts.append(f"threads={value}" if key == "threads" else part)
    return Mode("+".join(parts), **settings)


def _setting(part: str, name: str) -> tuple[str, Any]:
    if part in PRECISIONS:
        return "precision", part
    if part in SWITCHES:
        return part.replace("-", "_"), True
    if match := _THREADS.fullmatch(part):
        return "threads", int(match[1])
    known = (*PRECISIONS, *SWITCHES, "threads=N")
    hint = nearest(part, known) or f" Join any of these with +: {', '.join(known)}."
    raise UsageError(f"Unknown mode {name.strip()!r}.{hint}")
