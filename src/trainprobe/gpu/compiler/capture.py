"""Follows a call of compiled code, and ends the graph wherever Dynamo would have to."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from trainprobe.gpu.compiler import breaks, tape
from trainprobe.gpu.compiler.regions import Region
from trainprobe.gpu.compiler.tape import Tape
from trainprobe.gpu.device.backend import DEVICE, busy, reads_values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.tensors import MASKS, is_virtual
from trainprobe.gpu.nested import leaves

_autograd: Any = torch._C._autograd
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READING = "it needs a tensor's values for"
# Operators and functions that deal with storages or with autograd itself.
_UNTRACED = frozenset(("aten::set_", "aten::resize_", "aten::record_stream", "aten::is_set_to"))
_NEED_HISTORY = frozenset(
    ("backward", "grad", "register_hook", "retain_grad", "requires_grad_", "__set__")
)


class _Thread(threading.local):
    capture: "Capture | None" = None
    regions = 0  # compiled calls that are running, whether or not they could be captured


thread = _Thread()


class Capture:
    """One call. It is `thread.capture` while it records, and not while eager code runs in it."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._tape = Tape()
        self._is_recording = False
        self._must_be_eager = False
        self._checkpoints = self._checkpoint = 0
        self._policy: Callable[..., Any] | None = None
        self._hooks = _forget, _refuse

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._root = sys._getframe()
        with _Functions(self), _Operators(self):
            self._start()
            try:
                with breaks.watching(_untraceable):
                    result = function(*args, **kwargs)
            except BaseException:
                self._stop()
                with contextlib.suppress(torch.OutOfMemoryError):  # the first error matters
                    self._end(eagerly=True)
                raise
            finally:
                del self._root  # or the frame would keep its own arguments alive
            self._stop()
        self._end()
        return result

    @contextlib.contextmanager
    def outside(self, reason: str = "", is_certain: bool = True) -> Iterator[None]:
        """End the graph here, and let the body run eagerly."""
        self._stop()
        try:
            if reason:
                self.region.note_break(reason, is_certain and not self._checkpoint)
            self._end()
            yield
        finally:
            self._start()

    def give_up_loops(self) -> None:
        """Dynamo itself breaks the graph here, and so leaves every loop around it to Python."""
        for frame in filter(breaks.is_in_loop, breaks.callers(sys._getframe(), self._root)):
            self.region.skip(frame.f_code)

    def is_skipped(self) -> bool:
        """Whether the running function is one of those."""
        frames = breaks.callers(sys._getframe(), self._root) if self.region.skipped else []
        return bool(frames) and frames[0].f_code in self.region.skipped

    def break_at(self, name: str, caller: FrameType) -> None:
        """A signal's handler or a finalizer may call it in the middle of an operator."""
        if not self._is_recording and breaks.callers(caller, self._root):
            self.give_up_loops()
            with self.outside(f"it calls {name}"):
                self.region.note_refusal(name)

    @contextlib.contextmanager
    def checkpointed(self, policy: Callable[..., Any] | None) -> Iterator[None]:
        before = self._checkpoint, self._policy
        self._checkpoints += 1
        self._checkpoint, self._policy = self._checkpoint or self._checkpoints, policy
        try:
            yield
        finally:
            self._checkpoint, self._policy = before

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors = leaves(torch.Tensor, (args, kwargs))
        target = kwargs.get("device")
        is_on_card = any(map(is_virtual, tensors))
        if not is_on_card and (tensors or target not in (DEVICE, card.device)):
            return op(*args, **kwargs)  # the host's own work, or an upload
        if self._must_be_eager:
            with self.outside():
                pass
        reason, is_certain = _obstacle(op, args, tensors, target)
        if reason:
            if reason.startswith(_READING) and not self.region.captures_reads():
                self.give_up_loops()
            with self.outside(reason, is_certain):
                is_differentiable = any(tensor.requires_grad for tensor in tensors)
                if not (torch.is_grad_enabled() and is_differentiable and _is_repeatable(op)):
                    return op(*args, **kwargs)
            # Autograd has already tied this call to the histories that were just replaced.
            self._must_be_eager = True
        choice = self._choose(op, args, kwargs)
        self._is_recording = True
        try:
            return self._tape.record(op, args, kwargs, self._checkpoint, choice)
        finally:
            self._is_recording = False

    def _choose(self, op: Any, args: Any, kwargs: Any) -> str:
        if not self._checkpoint:
            return ""
        context = SelectiveCheckpointContext(is_recompute=False)
        choice = self._policy(context, op, *args, **kwargs) if self._policy else False
        if isinstance(choice, CheckpointPolicy):
            return choice.name
        return "MUST_SAVE" if choice else "PREFER_RECOMPUTE"

    def _end(self, eagerly: bool = False) -> None:
        ended, self._tape = self._tape, Tape()
        eagerly, self._must_be_eager = eagerly or self._must_be_eager, False
        if ended.calls:
            with tape.with_autograd():
                trace, outputs = ended.finish()
                ended.adopt(outputs, self.region.run(trace, ended.given, eagerly))

    def _start(self) -> None:
        self._before = (
            torch.is_autocast_cache_enabled(),
            torch._C._is_view_replay_enabled(),
            torch.compiler._is_compiling_flag,
        )
        _set_state(False, True, True)
        _autograd._push_saved_tensors_default_hooks(*self._hooks)
        thread.capture = self

    def _stop(self) -> None:
        thread.capture = None
        busy.place = None  # the graph's memory is not that of the first module in it
        self._hooks = _autograd._top_saved_tensors_default_hooks(True)
        _autograd._pop_saved_tensors_default_hooks()
        _set_state(*self._before)


def _untraceable(name: str, caller: FrameType) -> None:
    """One watch also serves the regions that are called between a region's graphs."""
    if thread.capture is not None:
        thread.capture.break_at(name, caller)


def _set_state(caches_casts: bool, replays_views: bool, is_compiling: bool) -> None:
    torch.set_autocast_cache_enabled(caches_casts)
    torch._C._set_view_replay_enabled(replays_views)
    torch.compiler._is_compiling_flag = is_compiling


def _forget(tensor: torch.Tensor) -> None:
    """Eager autograd must keep nothing alive, or it would pass for an output."""


def _refuse(nothing: None) -> torch.Tensor:
    raise card.refuse("a gradient takes a way through compiled code that could not be followed")


def _obstacle(op: Any, args: Any, tensors: list[Any], target: Any) -> tuple[str, bool]:
    """Why this operator cannot be in a graph, and whether that holds for Dynamo too."""
    name = op._schema.name
    if op.namespace not in ("aten", "prim", "trainprobe") or name in _UNTRACED:
        return f"it calls {name}", op.namespace == "c10d"
    is_copy = name == "aten::copy_" and args[0].is_cpu
    if is_copy or (target is not None and target.type == "cpu"):
        return "it copies a tensor to the host", True
    if name == "aten::index":
        reads = any(index.dtype in MASKS for index in tensors[1:])
    else:
        reads = reads_values(op)
    return f"{_READING} {name}" if reads else "", True


def _is_repeatable(op: Any) -> bool:
    returned = [str(value.type) for value in op._schema.returns]
    is_copy = op._schema.name in ("aten::_to_copy", "aten::copy_")
    return op.namespace != "c10d" and not is_copy and any("Tensor" in kind for kind in returned)


def _is_composite(op: Any) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(op.name(), _COMPOSITE) and not has(op.name(), torch._C.DispatchKey.PrivateUse1)


class _Operators(TorchDispatchMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if thread.capture is not self._capture or func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        if torch.is_inference_mode_enabled() and _is_composite(func):
            with self:  # autograd would have taken it apart before it came here
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        return self._capture.dispatch(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees a call before autograd does, which is too late for these."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if thread.capture is not self._capture or name == "__get__":
            return func(*args, **kwargs)
        tensors = leaves(torch.Tensor, (args, kwargs))
        if name == "backward":
            self._capture.give_up_loops()
        needs_history = name in _NEED_HISTORY and not all(tensor.is_cpu for tensor in tensors)
        if needs_history or self._capture.is_skipped():
            with self._capture.outside():
                return func(*args, **kwargs)
        if kind := _special_kind(tensors):
            with self._capture.outside(f"it computes with {kind}", is_certain=False):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _special_kind(tensors: list[torch.Tensor]) -> str:
    """The first that cannot be on the tape. Without gradients, a wrapper's parts can be."""
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            if is_tracked or not _is_wrapper(tensor):
                return f"a {type(tensor).__name__}"
        elif tensor.layout != torch.strided:
            return "a sparse tensor"
    return ""


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """torch's own, for sharded and jagged tensors, work out their shapes on fake tensors."""
    is_torchs = type(tensor).__module__.startswith("torch.")
    return is_traceable_wrapper_subclass(tensor) and not is_torchs
