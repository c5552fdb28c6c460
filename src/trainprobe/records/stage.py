"""What a worker finds when it calls a preparation stage."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    seconds: float
    failure: str  # its cause, or empty


@dataclass
class StageRun:
    import_seconds: float = 0.0
    calls: list[Call] = field(default_factory=list)
