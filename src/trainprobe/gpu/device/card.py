"""The state of the virtual GPU in this process."""

import os
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch

from trainprobe.gpu.allocator.config import cublas_workspace_bytes
from trainprobe.gpu.device.backend import DEVICE, Unsupported
from trainprobe.gpu.device.ledger import Held, Ledger
from trainprobe.gpu.timing.progress import Progress
from trainprobe.records.activity import Guess, Operator
from trainprobe.records.gpu import Gpu
from trainprobe.records.world import World


class _PerThread(threading.local):
    stream = 0
    in_backward = False


class Card:
    """Patches are installed once; each trial then chooses its card with `reset`."""

    gpu: Gpu
    ledger: Ledger

    def __init__(self) -> None:
        self.kind = "cuda"  # the device type that it answers to
        self.count = 1  # devices that the program sees; a rank simulates only its own
        self.device = torch.device("cuda", 0)
        self.world = World()
        self.has_chosen = True  # False until a rank among several calls set_device
        self.has_joined = False  # a process group
        self.broadcasts: dict[str, list[bytes]] = {}
        self.thread = _PerThread()
        self.generator = torch.Generator()
        # With real values, drawing from the CPU's generator gives the losses of a run on the CPU.
        self.own_generator = False
        # Never cleared, because cached plans hold indexes into it.
        self.operators: list[Operator] = []
        self._noted: dict[tuple[Any, ...], int] = {}

    def reset(self, gpu: Gpu, total: int, capped: bool, real: bool) -> None:
        self.gpu = gpu
        self.real = real
        self.ledgers = [Ledger(total, gpu.context_bytes, capped, n) for n in range(gpu.count)]
        self.ledger = self.ledgers[0]  # with several, that of the operator being run
        self.is_several = gpu.count > 1
        self.count = max(gpu.count, self.world.nproc)
        self.sequence: list[int] = []  # the calls since `take_calls`
        self.ran: set[int] = set()  # and those before
        self.taken = 0
        self.clock = Progress(self.operators, gpu)
        self.guesses: dict[Guess, None] = {}
        self.has_given_guesses = False  # to the host
        self.assumptions: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.refusals: list[str] = []
        self.on_read: Callable[[torch.Tensor], None] | None = None  # hears what the host reads
        self.on_selection: Callable[[], None] = lambda: None  # known values decided a large size
        self.on_wait: Callable[[], None] = lambda: None
        self.on_event: Callable[[], None] = lambda: None  # the clock is about to be read
        self.compiled: dict[str, tuple[str, int]] = {}  # each graph's outline and length
        self.captured: list[int] | None = None  # calls taken while a CUDA graph is captured
        self.doubts: dict[str, None] = {}  # compiled code that was simulated eagerly
        self.estimated_bytes = 0
        self.workspaces: dict[object, int] = {}  # cuDNN's choice for each convolution
        self._has_guests = False
        self._blas: dict[tuple[int, int, int], Held] = {}

    def note(self, name: str, **arguments: Any) -> None:
        """Put a transfer or a collective among the operators, for the time model."""
        self.sequence.append(self.index_of(name, **arguments))

    def index_of(self, name: str, **arguments: Any) -> int:
        key = (name, *arguments.values())
        if key not in self._noted:
            self._noted[key] = len(self.operators)
            self.operators.append(Operator(name, arguments, (), ()))
        return self._noted[key]

    def add(self, call: Operator, key: tuple[Any, ...] | None) -> int:
        """Its index, which it shares with any earlier call that had the same key."""
        index = self._noted.setdefault(key, len(self.operators)) if key else len(self.operators)
        if index == len(self.operators):
            self.operators.append(call)
        return index

    def guessed(self, kind: Literal["shape", "branch"], operator: str) -> None:
        self.guesses[Guess(kind, operator, self.ledger.where()[0])] = None

    def take_calls(self) -> list[int]:
        """Hand over the calls so far, so that the list does not grow with the run."""
        self.clock.follow(self.sequence)
        calls, self.sequence = self.sequence, []
        self.ran.update(calls)
        if self.captured is not None:
            self.captured += calls
        self.taken += len(calls)
        return calls

    def calls(self) -> int:
        return self.taken + len(self.sequence)

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def estimate(self, nbytes: int, what: str) -> None:
        """Disclose memory whose real size is not published."""
        if nbytes:
            self.estimated_bytes = max(self.estimated_bytes, nbytes)
            self.assume(f"Nobody publishes {what}, so it is estimated and the range is wider.")

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def refuse(self, reason: str) -> Unsupported:
        """The error to raise. It is remembered, in case the program swallows it."""
        self.refusals.append(reason)
        return Unsupported(reason)

    def visible(self) -> int:
        """How many cards the program sees, since it may hide some of several."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "") if self.is_several else ""
        return self.count if listed in ("", "-1") else min(len(listed.split(",")), self.count)

    def ledger_of(self, index: int) -> Ledger:
        return self.ledgers[index] if self.is_several else self.ledger

    def check_index(self, device: torch.device | None) -> None:
        """Choose among several cards. Of a rank's, only its own is simulated."""
        if device is None or device == DEVICE:
            return
        if self.is_several and device.type == self.kind:
            index = self.device.index if device.index is None else device.index
            if index >= self.visible():
                raise RuntimeError("CUDA error: invalid device ordinal")
            self.ledger = self.ledgers[index]
            return
        if device.type != self.kind or device.index in (None, self.device.index):
            return
        if device.index == 0:
            self.strayed("cuda:0 is named")
            return
        raise self.refuse(
            f"the program puts tensors on {device}, and only {self.device} is simulated; "
            f"several GPUs in one process are written like --gpu {device.index + 1}x{self.gpu.name}"
        )

    def strayed(self, how: str, nbytes: int = 0) -> None:
        """The node's other ranks use GPU 0. Each makes a context there, and leaves `nbytes`."""
        if self.world.nproc == 1 or os.environ.get("CUDA_VISIBLE_DEVICES", "").isdecimal():
            return
        if not self._has_guests or nbytes:
            site = self.ledger.where()[0]
            self.warn(
                f"Every rank uses GPU 0, because {how}{f' at {site}' if site else ''}. Each "
                f"leaves a context and its tensors there, which can fill that GPU first."
            )
        if self.device.index == 0:
            each = nbytes + (0 if self._has_guests else self.gpu.context_bytes)
            self.ledger.take_outside(each * (self.count - 1))
        self._has_guests = True

    def use_blas(self) -> None:
        """cuBLAS keeps a workspace for each thread and stream. Backward has its own thread."""
        thread = 0 if self.thread.in_backward else threading.get_ident()
        key = thread, self.thread.stream, self.ledger.index
        if key not in self._blas:
            size = cublas_workspace_bytes(self.gpu.capability, os.environ)
            if size:
                self._blas[key] = self.ledger.take(size, self.thread.stream, "workspace")

    def synchronize(self) -> None:
        """The host has waited for the device, so frees that waited on other streams happen."""
        for ledger in self.ledgers:
            ledger.allocator.complete_events()
        self.on_wait()


card = Card()
