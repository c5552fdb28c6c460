"""Real CUDA, ROCm and XPU devices, read through their caching allocator."""

from typing import Any

import torch

from trainprobe.records.activity import Activity, Reading
from trainprobe.worker.devices.base import Device

# The driver only says how much is in use altogether. Of what is in use at the start, up to this
# much is taken to be our own context and the rest to be other processes'. The sum is exact.
_LARGEST_CONTEXT = 700 << 20


class Accelerator(Device):
    def __init__(self, kind: str, memory: int | None, index: int = 0) -> None:
        super().__init__()
        self.kind = kind
        self._api: Any = getattr(torch, kind)
        self._memory = memory
        self._index = index  # each rank reads its own GPU
        self._others: int | None = None
        self._failures = 0
        self._peaks = (0, 0)
        # The program may reset the peaks too, and what it wipes must not be lost.
        self._reset = self._api.reset_peak_memory_stats
        self._api.reset_peak_memory_stats = self._api.memory.reset_peak_memory_stats = self._fold

    def synchronize(self) -> None:
        if self._api.is_initialized():
            self._api.synchronize(self._index)

    def read(self) -> Reading:
        if not self._api.is_initialized():  # the program may still configure the allocator
            return Reading()
        stats = self._fold()
        peaks, self._peaks = self._peaks, (0, 0)
        allocated, reserved = (stats[f"{k}_bytes.all.current"] for k in ("allocated", "reserved"))
        free, total = self._api.mem_get_info(self._index)
        outside = total - free - reserved
        if self._others is None:
            self._others = max(outside - _LARGEST_CONTEXT, 0)
            self._limit(outside - self._others, total)
        if stats.get("num_ooms", 0) > self._failures:
            self._failures = stats["num_ooms"]
            self.on_failure(0)
        held = stats.get("requested_bytes.all.current", allocated)
        blocks = stats.get("allocation.all.current", 0)
        return Reading(allocated, reserved, *peaks, max(outside - self._others, 0), held, blocks)

    def describe(self, activity: Activity) -> list[str]:
        properties = self._api.get_device_properties(self._index)
        activity.device, activity.others = properties.name, self._others or 0
        usable = properties.total_memory - activity.others
        activity.capacity = min(usable, self._memory or usable)
        return []

    def is_oom(self, error: BaseException) -> bool:
        """Libraries that allocate for themselves report it in their own words."""
        signs = ("out of memory", "_ALLOC_FAILED", "unable to find an engine")
        said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
        return said or super().is_oom(error)

    def _fold(self, device: Any = None) -> dict[str, int]:
        self._api.init()
        stats = self._api.memory_stats(self._index)
        self._peaks = (
            max(self._peaks[0], stats["allocated_bytes.all.peak"]),
            max(self._peaks[1], stats["reserved_bytes.all.peak"]),
        )
        self._reset(self._index)
        return stats

    def _limit(self, context: int, total: int) -> None:
        if self._memory and self._memory < total:
            share = max(self._memory - context, 0) / total
            self._api.set_per_process_memory_fraction(share, self._index)
