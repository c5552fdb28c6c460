"""The description of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """One card, as torch sees it."""

    name: str  # catalogue key, such as "t4"
    title: str  # what torch.cuda.get_device_name() returns
    memory_bytes: int  # total_memory, which is less than the size on the box
    capability: tuple[int, int]
    context_bytes: int  # taken outside the caching allocator
    sm_count: int
