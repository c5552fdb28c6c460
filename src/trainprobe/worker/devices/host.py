"""Devices that live in the machine's own memory: the CPU, and Apple's MPS."""

import sys
from collections.abc import Iterable

import psutil
import torch

from trainprobe.gpu.compiler import dynamo
from trainprobe.records.activity import Activity, Reading, Role
from trainprobe.worker.devices.base import Device, stored_parts
from trainprobe.worker.devices.tracking import TensorTracker


def resident_peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class _Tracked(Device):
    def __init__(self, kind: str, memory: int | None, track: bool) -> None:
        super().__init__()
        self.kind = kind
        self._memory = memory
        self._tracker = TensorTracker(kind)
        if track:  # it slows every operator, so timed runs go without
            self._tracker.__enter__()
            self._tracker.follow_resizes()

    def operators(self) -> int:
        return self._tracker.operators

    def held(self) -> int:
        return self._tracker.live

    def tag(self, tensors: Iterable[torch.Tensor], role: Role) -> None:
        tensors = list(stored_parts(tensors))
        for tensor in tensors:  # weights that were read from a file came from no operator
            self._tracker.note(tensor)
        super().tag(tensors, role)


class Cpu(_Tracked):
    """Allocated is the live tensors; the device figure is the process's resident memory."""

    def __init__(self, memory: int | None, track: bool = True) -> None:
        super().__init__("cpu", memory, track)
        self._process = psutil.Process()
        self._free = psutil.virtual_memory().available + self._process.memory_info().rss
        self._highest = 0

    def synchronize(self) -> None:
        pass

    def read(self) -> Reading:
        live, peak = self._tracker.live, self._tracker.take_peak()
        self._highest = max(self._highest, peak)
        outside = max(resident_peak() - self._highest, 0)
        return Reading(live, live, peak, peak, outside, live)

    def describe(self, activity: Activity) -> list[str]:
        activity.device, activity.capacity = "CPU", self._memory or self._free
        text = "On the CPU, the peak is this process's resident memory. Host adds its workers."
        unseen = "Tensors that compiled kernels make are in that peak, but not in its parts."
        return [text, unseen] if dynamo.has_compiled() else [text]

    def is_oom(self, error: BaseException) -> bool:
        signs = ("can't allocate memory", "not enough memory")
        return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


class Mps(_Tracked):
    """The driver's figure is sampled between phases; MPS keeps freed memory, so it holds peaks."""

    def __init__(self, memory: int | None, track: bool = True) -> None:
        super().__init__("mps", memory, track)
        self._capacity = min(torch.mps.recommended_max_memory(), memory or sys.maxsize)
        if memory:
            torch.mps.set_per_process_memory_fraction(
                self._capacity / torch.mps.recommended_max_memory()
            )

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def read(self) -> Reading:
        allocated = torch.mps.current_allocated_memory()
        driver = torch.mps.driver_allocated_memory()
        peak = max(self._tracker.take_peak(), allocated)
        return Reading(allocated, driver, peak, max(driver, peak), 0, allocated)

    def describe(self, activity: Activity) -> list[str]:
        activity.device, activity.capacity = "Apple GPU (MPS)", self._capacity
        return []

    def is_oom(self, error: BaseException) -> bool:
        return any(sign in str(error) for sign in ("out of memory", "Invalid buffer size"))
