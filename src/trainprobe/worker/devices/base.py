"""What the watcher needs from a device."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from trainprobe.records.activity import Activity, Allocation, Reading, Role
from trainprobe.records.site import Site
from trainprobe.worker.devices.clock import Clock

Where = Callable[..., tuple[Site | None, str]]


class Device(ABC):
    """The defaults suit real devices, which cannot say what each allocation was for."""

    kind: str  # the device type that programs name
    is_simulated = False

    def __init__(self) -> None:
        self.on_failure: Callable[[int], None] = lambda tried: None
        self.clock = Clock(self.synchronize)
        self._roles: weakref.WeakKeyDictionary[Any, Role] = weakref.WeakKeyDictionary()

    def attach(self, where: Where, on_failure: Callable[[int], None]) -> None:
        """`where` gives the current line and module; `on_failure` hears of each OOM."""
        self.on_failure = on_failure

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    @abstractmethod
    def read(self) -> Reading:
        """Memory now, and its peaks since the last call."""

    @abstractmethod
    def describe(self, activity: Activity) -> list[str]:
        """Fill in what the device knows, and return its assumptions."""

    def settle(self, survived: bool) -> None:  # noqa: B027
        """Report the allocations that failed since the last call, unless they were `survived`."""

    def hollow_bytes(self) -> int:
        """Host memory that a real run would hold now, and this one does not."""
        return 0

    def hollow_peak(self) -> int:
        """The most that the process would have held, at a moment when some of it was hollow."""
        return 0

    def operators(self) -> int:
        """How many have run, where they are counted."""
        return 0

    def take_calls(self) -> list[int]:
        """The operators since this was last asked, where they are recorded."""
        return []

    def live_by_site(self) -> Mapping[Site | None, int]:
        """Bytes by the line that allocated them, where that is known."""
        return {None: self.held()}

    @abstractmethod
    def held(self) -> int:
        """Bytes in use now. Unlike `read`, it leaves the peaks alone."""

    def forget(self, keep: Callable[[Allocation], bool]) -> None:
        """Drop the allocations that have been recorded, but for these."""
        return

    def is_rebuilt(self, site: Site | None) -> bool:
        """Whether most of that line's memory is one recent tensor, as after a concatenation."""
        return False

    def recorded(self) -> int:
        """How many allocations are on record."""
        return 0

    def tag(self, tensors: Iterable[torch.Tensor], role: Role) -> None:
        for tensor in stored_parts(tensors):
            if tensor.device.type == self.kind and tensor.layout == torch.strided:
                self._roles[tensor.untyped_storage()] = role

    def census(self) -> Mapping[str, int]:
        """The bytes of tagged tensors that are alive."""
        total: Counter[str] = Counter()
        for storage, role in list(self._roles.items()):
            total[role] += storage.nbytes()
        return dict(total)

    def is_oom(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def objection(self, error: BaseException | None) -> str:
        """Why the run says nothing about the program, if so. `error` is what ended it."""
        signs = (
            "No CUDA GPUs are available", "no NVIDIA driver", "not compiled with CUDA",
            "invalid device ordinal", "not linked with support for", "not compiled with XPU",
            "CUDA driver version is insufficient", "torch.cuda.is_available() is False",
            "only supported with GPUs", "doesn't have NCCL", "_cuda_setDevice",
            "Cannot re-initialize CUDA",
        )  # fmt: skip
        if error is None or not any(sign in str(error) for sign in signs):
            return ""
        return (
            f"The program insists on a device other than {self.kind}, which is hidden or missing. "
            "Simulate it with --gpu, as in --gpu t4."
        )


def stored_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The plain tensors that hold these ones' memory."""
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            continue
        tensor = local_part(tensor)
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            try:
                part.untyped_storage()
            except (NotImplementedError, RuntimeError):  # wrapped by a torch.func transform
                continue
            yield part


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a distributed tensor; any other tensor itself."""
    if to_local := getattr(tensor, "to_local", None):
        with torch.no_grad():
            return to_local()
    return tensor
