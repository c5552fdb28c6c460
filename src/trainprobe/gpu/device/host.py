"""Runs a virtual call for real, on CPU tensors."""

import ctypes
import mmap
import sys
import traceback
from typing import Any

import torch

from trainprobe.errors import Bug
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.plans import CallPlan, New, operation
from trainprobe.gpu.device.tensors import NARROW, Layout, point
from trainprobe.gpu.nested import each

_UNTOUCHED = 1 << 18
_PARALLEL = 1 << 15  # elements, from which torch shares a copy among its threads
_MAP_NORESERVE = 0x4000
# The dispatcher's state outside any kernel, autocast region or inference mode.
_INCLUDED = torch._C._dispatch_tls_local_include_set()
_EXCLUDED = torch._C._dispatch_tls_local_exclude_set()
_empty = torch.empty
_CPU = torch.device("cpu")


class plain_torch:
    """Sets aside the modes that the program's call is running under."""

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._guards: tuple[Any, ...] = (
            torch._C._InferenceMode(False),
            torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED),
            torch._C.DisableTorchFunction(),
        )
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._grad)


def raise_if_ours(error: Exception, operator: str) -> None:
    """Our own lines fail on purpose only with RuntimeError, as torch does to reject a call."""
    if isinstance(error, Bug):
        raise error
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    ours = str(frame.f_globals.get("__name__")).startswith("trainprobe.")
    if ours and not isinstance(error, RuntimeError):
        raise Bug(f"{type(error).__name__} while simulating {operator}: {error}") from error


def view(storage: Any, dtype: torch.dtype, shape: Any, stride: Any, offset: int) -> torch.Tensor:
    if not torch.is_inference_mode_enabled():
        return point(_empty(0, dtype=dtype, device=_CPU), storage, offset, shape, stride)
    with torch._C._InferenceMode(False):
        return view(storage, dtype, shape, stride, offset)


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """A clone. For a batch, waking torch's threads would take several times as long as copying."""
    is_coded = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    if is_coded or tensor.numel() < _PARALLEL or not (tensor.is_cpu and tensor.is_contiguous()):
        return torch._C.TensorBase.clone(tensor)
    copy = _empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def zeros(nbytes: int) -> Any:
    """A storage of zeros. A large one takes no memory until it is written."""
    if nbytes < _UNTOUCHED:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    if sys.platform == "linux":  # unreserved, or a fork could be refused for want of memory
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    elif sys.platform == "win32":
        pages = _sparse_pages(nbytes)
    else:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


if sys.platform == "win32":

    def _sparse_pages(nbytes: int) -> mmap.mmap:
        """Windows commits anonymous and copied pages against the page file, but not a file's."""
        import msvcrt
        import tempfile

        set_sparse = 0x900C4
        with tempfile.TemporaryFile() as file:  # it lasts for as long as the mapping
            handle, returned = (
                ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())),
                ctypes.c_ulong(),
            )
            control = ctypes.windll.kernel32.DeviceIoControl
            control(handle, set_sparse, None, 0, None, 0, ctypes.byref(returned), None)
            return mmap.mmap(file.fileno(), nbytes)


def hollow(nbytes: int) -> Any:
    """Zeros that stand for unknown values, marked so that nobody need write them to disk."""
    return hollow_file(nbytes)


def hollow_file(nbytes: int) -> Any:
    """The same for a mapped file, whose pages do not count as the program's host memory."""
    storage = zeros(nbytes)
    storage.hollow = True
    return storage


def stored(values: torch.Tensor, layout: Layout) -> Any:
    """A storage that holds `values` in the layout that CUDA would have given them."""
    storage = values.untyped_storage()
    if Layout.of(values) == layout and storage.nbytes() == layout.nbytes and not values.is_conj():
        return storage
    storage = zeros(layout.nbytes)
    if values.numel() and 0 not in layout.shape:  # the CPU leaves some statistics empty
        fits = values.numel() == torch.Size(layout.shape).numel()
        target = view(storage, layout.dtype, layout.shape, layout.stride, 0)
        target.copy_(values.reshape(layout.shape) if fits else values)
    return storage


def draw_seed(generator: Any) -> int:
    drawn = _empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return torch._C.TensorBase.tolist(drawn)  # type: ignore[return-value]  # past what notes the program's reads


def call(plan: CallPlan, args: Any, kwargs: Any, views: list[torch.Tensor]) -> list[torch.Tensor]:
    """The call's new tensors, in the plan's order. `views` are its tensor arguments."""
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    narrow = any(tensor.dtype in NARROW for tensor in views)
    # CUDA's layers accumulate 16-bit inputs in fp32, and the CPU does that quickest by widening.
    widen = plan.rules.heavy and "_foreach_" not in plan.name and not plan.name.endswith("_")
    try:
        result = _run(plan, args, kwargs, views, narrow and (widen or bool(plan.rules.values)))
    except RuntimeError as error:
        if narrow and "not implemented for" in str(error):
            result = _run(plan, args, kwargs, views, True)
        elif card.real and "Could not run" in str(error):
            raise card.refuse(f"{plan.name} has no CPU kernel to give real values") from None
        else:
            raise
    found = [_empty(0, device="cpu")] * len(plan.outputs)
    collect(plan.result, result, found)
    # Some kernels hand back their input, which a later write must not reach.
    given = {tensor.untyped_storage().data_ptr() for tensor in views}
    return [t.clone() if t.untyped_storage().data_ptr() in given else t for t in found]


def _run(plan: CallPlan, args: Any, kwargs: Any, views: list[torch.Tensor], widen: bool) -> Any:
    wide = [t.float() if widen and t.dtype in NARROW else t for t in views]
    supply = iter(wide)
    args, kwargs = each(torch.Tensor, lambda tensor: next(supply), (args, kwargs))
    if plan.rules.values and not plan.written:
        result = plan.rules.values(operation(plan.op).named(args, kwargs))
    else:
        result = plan.op(*args, **kwargs)
    for position in plan.written:
        if wide[position] is not views[position]:
            views[position].copy_(wide[position])
    return result


def collect(template: Any, result: Any, found: list[torch.Tensor]) -> None:
    if isinstance(template, New):
        if isinstance(result, torch.Tensor):
            found[template.position] = result
    elif type(template) in (list, tuple):
        for part, value in zip(template, result, strict=False):
            collect(part, value, found)
