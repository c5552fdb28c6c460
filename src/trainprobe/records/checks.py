"""The answers of `check` and their evidence."""

from dataclasses import dataclass, field
from typing import Literal

CHECKS = ("finite", "update", "reload", "resume", "export", "data", "program", "learning")

Status = Literal["pass", "fail", "skip"]


@dataclass
class Check:
    name: str
    status: Status
    detail: str


@dataclass
class TensorFault:
    """A trainable tensor that does not learn."""

    name: str
    fault: str  # a key of EXPLANATIONS in worker/tasks/check/update.py


@dataclass
class Probe:
    """Training steps at one input shape."""

    case: str
    shape: str
    warmup_seconds: float | None = None
    step_seconds: float | None = None
    loss: float | None = None
    peak_bytes: int | None = None  # allocated on the device; on the CPU, the process's memory
    error: str = ""


@dataclass
class Reload:
    model: str
    method: Literal["state_dict", "save_pretrained"]
    file_bytes: int
    save_seconds: float
    max_difference: float | None = None


@dataclass
class Resume:
    """One interruption. Differences are relative to the size of the tensor."""

    saved_after: int  # optimizer steps
    steps_compared: int
    noise: float | None = None  # between two uninterrupted runs
    max_difference: float | None = None
    first_difference: str = ""


@dataclass
class ExportCase:
    """ONNX Runtime against the eager model. `skip` means that the eager model refuses the case."""

    case: str
    shape: str
    status: Status
    max_difference: float | None = None
    argmax_agrees: bool | None = None
    error: str = ""


@dataclass
class Export:
    model: str
    exporter: str
    opset: int | None = None
    file_bytes: int | None = None
    dynamic_axes: list[str] = field(default_factory=list)
    cases: list[ExportCase] = field(default_factory=list)


@dataclass
class DataRead:
    """How much of one loader's data was read."""

    role: Literal["training", "validation", "other"]
    line: str | None
    samples: int | None  # None for a stream that was not read to its end
    read: int
    seconds: float


@dataclass
class Rates:
    """An optimizer's highest learning rate, at some steps of the real run."""

    optimizer: str
    steps: list[int]
    values: list[float]
    projected_from: int | None = None  # the step from which only its scheduler was run


@dataclass(kw_only=True)
class Evidence:
    """What the result holds besides the fields of every result. A worker fills most of it."""

    checks: list[Check]
    required: list[str] = field(default_factory=list)  # named in --only, so a skip is no answer
    device: str = ""
    basis: Literal["simulated", "measured"] = "measured"
    reason: str = ""  # why the program could not be checked
    model: str = ""
    revision: str | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    precision: str = ""
    updates: int = 0
    fp16_headroom: float | None = None  # 65,504 over the largest fp16 activation
    tensors: list[TensorFault] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    reloads: list[Reload] = field(default_factory=list)
    resumes: list[Resume] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    data: list[DataRead] = field(default_factory=list)
    learning_rates: list[Rates] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # the mean of each update that was watched
    fixed_batch_losses: list[float] = field(default_factory=list)
    timed_out: list[str] = field(default_factory=list)  # the checks that ran out of time
    complete: bool | None = None  # no check ran out of time, or saw only a part of the run
    incomplete_reasons: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    traceback: str = ""
    output: str = ""


def combined(name: str, parts: list[Check]) -> Check:
    """One answer for several models: any failure fails, and any gap keeps it from passing."""
    failed = [part for part in parts if part.status == "fail"]
    passed = all(part.status == "pass" for part in parts)
    status: Status = "fail" if failed else "pass" if passed else "skip"
    return Check(name, status, " ".join(part.detail for part in failed or parts))
