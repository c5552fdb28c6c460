"""What a run takes of its machine: each of several cards, host memory and the disk."""

from dataclasses import dataclass


@dataclass
class CardUse:
    """One of several cards in a process."""

    index: int
    peak_allocated_bytes: int
    peak_device_bytes: int
    is_replica: bool = False  # nn.DataParallel copied the model to it


@dataclass
class HostUse:
    """Over the real run."""

    process_bytes: int = 0  # at its peak, with weights at their real size
    workers_bytes: int = 0  # that loader workers add, and the batches that they hold ready
    written_bytes: int = 0  # the most that the program's files take at once
    memory_is_projected: bool = False
    disk_is_projected: bool = False
