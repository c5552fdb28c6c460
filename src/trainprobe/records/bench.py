"""The parts of the result of `bench`."""

from dataclasses import dataclass, field
from typing import Literal

from trainprobe.records.bench_trials import Status, Step

Standing = Literal["baseline", "faster", "slower", "tie"]


@dataclass
class Row:
    """One mode of one case at one batch size. A figure that was not established is None."""

    case: str
    mode: str
    batch_size: int
    step: Step
    device: str
    basis: Literal["simulated", "measured"]
    status: Status = "ok"
    emulated: bool = False
    ms_per_batch: float | None = None  # the median over the rounds
    ms_per_batch_range: tuple[float, float] | None = None  # quartiles, or the prediction's range
    ms_per_sample: float | None = None
    samples_per_second: float | None = None
    speedup: float | None = None  # over the baseline
    standing: Standing | None = None
    peak_bytes: int | None = None
    tflops: float | None = None
    max_error: float | None = None  # as a share of the reference output's largest magnitude
    max_absolute_error: float | None = None
    fp16_headroom: float | None = None  # 65,504 over the largest activation in strict fp32
    setup_seconds: float | None = None  # the first call's excess: compiling, autotuning
    rounds: int = 0
    note: str = ""


@dataclass
class Recommendation:
    case: str
    batch_size: int
    device: str
    mode: str | None
    reason: str
    accuracy_measured: bool = False
    code: list[str] = field(default_factory=list)  # the lines that turn the mode on


@dataclass
class Comparison:
    """A row beside its match in an earlier result."""

    case: str
    mode: str
    batch_size: int
    device: str
    earlier_ms: float
    ms: float | None  # None if it no longer runs
    ratio: float | None  # above 1 is slower
    change: Literal["faster", "slower", "tie", "broken"]
    regression: bool = False  # by --fail-slower
