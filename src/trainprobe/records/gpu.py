"""The description of a GPU."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class OperatorTime(NamedTuple):
    """How long one operator of gpu/timing/probes.py took on the card itself."""

    probe: str
    precision: str
    shape: tuple[int, ...]
    seconds: float


class Workspace(NamedTuple):
    """What cuDNN borrowed on the card itself, for one pass over a square convolution."""

    computes: str  # output, or the gradient of the input or the weight
    precision: str
    channels_last: bool
    shape: tuple[int, ...]  # batch, channels, side and window
    bytes: int


@dataclass(frozen=True)
class Gpu:
    """One card, as torch sees it."""

    name: str  # catalogue key, such as "t4"
    title: str  # what torch.cuda.get_device_name() returns
    memory_bytes: int  # total_memory, which is less than the size on the box
    capability: tuple[int, int]
    context_bytes: int  # taken outside the caching allocator
    sm_count: int

    # Datasheet peaks: dense, with fp32 accumulation. None where the card has no such tensor
    # cores, or where a user's file does not say.
    fp32_tflops: float | None = None
    tf32_tflops: float | None = None
    fp16_tflops: float | None = None
    bf16_tflops: float | None = None
    memory_bytes_per_second: float | None = None
    l2_bytes: int | None = None
    power_watts: float | None = None  # the board's limit, which can hold it below those peaks

    # In one direction. The link to another GPU is NVLink where it is built in, or else PCIe.
    link_bytes_per_second: float | None = None
    link_latency_seconds: float | None = None
    pcie_bytes_per_second: float | None = None

    estimated: tuple[str, ...] = ()  # the fields above that nobody measured or published

    # From `trainprobe calibrate`.
    timings: tuple[OperatorTime, ...] = ()
    workspaces: tuple[Workspace, ...] = ()

    platform: Literal["cuda", "rocm", "mps"] = "cuda"
    count: int = 1  # of such cards that one process sees
