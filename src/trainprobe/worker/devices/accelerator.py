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
        self._absorbed = 0  # failures that a model's call or a backward pass survived
        self._theirs: dict[str, int] = {}  # the peaks since the program's own last reset
        self._stats, self._reset = self._api.memory_stats, self._api.reset_peak_memory_stats
        self._share_peaks()

    def synchronize(self) -> None:
        is_capturing = getattr(self._api, "is_current_stream_capturing", bool)
        if self._api.is_initialized() and not is_capturing():  # a wait would spoil the CUDA graph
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
        self.settle(survived=False)
        held = stats.get("requested_bytes.all.current", allocated)
        return Reading(allocated, reserved, *peaks, max(outside - self._others, 0), held)

    def held(self) -> int:
        return self._api.memory_allocated(self._index) if self._api.is_initialized() else 0

    def settle(self, survived: bool) -> None:
        """cuDNN asks for workspaces that it can do without, and the allocator counts those too."""
        if not self._api.is_initialized():
            return
        count = self._stats(self._index).get("num_ooms", 0)
        new, self._failures = count - self._failures, count
        if survived:
            self._absorbed += max(new, 0)
        elif new > 0:
            self.on_failure(0)

    def describe(self, activity: Activity) -> list[str]:
        properties = self._api.get_device_properties(self._index)
        activity.device, activity.others = properties.name, self._others or 0
        usable = properties.total_memory - activity.others
        activity.capacity = min(usable, self._memory or usable)
        text = "A call was refused memory and did without it, as cuDNN does with a slower kernel."
        return [text] if self._absorbed else []

    def is_oom(self, error: BaseException) -> bool:
        """Libraries that allocate for themselves report it in their own words."""
        signs = ("out of memory", "_ALLOC_FAILED")
        if "unable to find an engine" in str(error) and self._api.is_initialized():
            # A broken installation says the same, without having been refused any memory.
            return self._stats(self._index).get("num_ooms", 0) > self._absorbed
        said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
        return said or super().is_oom(error)

    def _share_peaks(self) -> None:
        """We and the program both reset the peaks, and neither may wipe the other's."""

        def stats(device: Any = None) -> dict[str, int]:
            now = self._stats(device)
            kept = self._theirs if self._is_ours(device) else {}
            return {**now, **{key: max(now.get(key, 0), peak) for key, peak in kept.items()}}

        def reset(device: Any = None) -> None:
            if self._is_ours(device):
                self._fold()
                self._theirs.clear()
            else:
                self._reset(device)

        def peak(what: str) -> Any:
            return lambda device=None: stats(device).get(f"{what}_bytes.all.peak", 0)

        shared = {"memory_stats": stats, "reset_peak_memory_stats": reset}
        shared |= {f"max_memory_{what}": peak(what) for what in ("allocated", "reserved")}
        for module in (self._api, self._api.memory, torch.accelerator):
            vars(module).update(shared)

    def _is_ours(self, device: Any) -> bool:
        index = device if isinstance(device, int | None) else torch.device(device).index
        return index in (None, self._index)

    def _fold(self) -> dict[str, int]:
        self._api.init()
        stats = self._stats(self._index)
        for key in (key for key in stats if key.endswith(".peak")):
            self._theirs[key] = max(self._theirs.get(key, 0), stats[key])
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
