"""DeepSpeed runs its own ZeRO. Only the operators that it would compile are replaced."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from trainprobe.gpu.device import hollow, host
from trainprobe.gpu.device.backend import replace_function
from trainprobe.gpu.device.card import card
from trainprobe.gpu.libraries.stand_ins.launches import adopt, launch, mirrors
from trainprobe.when_imported import when_imported

Tensor = torch.Tensor
_SCANS = ("isinf", "isnan", "isfinite")
_OFFLOADED = (
    "The step time leaves out DeepSpeed's optimizer on the CPU and the copies of gradients to it, "
    "so the real step is slower."
)


def install() -> None:
    when_imported("deepspeed.ops.op_builder", _replace_builders)
    # It is imported before zero.Init takes copies of torch's factories, which it later puts back.
    when_imported("deepspeed.ops.op_builder", _offload_to_nowhere)


def _replace_builders(builders: Any) -> None:
    for kind in vars(builders).values():
        if isinstance(kind, type) and hasattr(kind, "jit_load"):
            kind.load = _load  # type: ignore[attr-defined]
            kind.is_compatible = lambda self, verbose=False: self.name in _OPERATORS  # type: ignore[attr-defined]


def _load(builder: Any, verbose: bool = False) -> Any:
    if builder.name not in _OPERATORS:
        raise card.refuse(
            f"it uses DeepSpeed's {builder.name}, a compiled operator with no stand-in"
        )
    return _OPERATORS[builder.name]()


def _adam(tensors: Any, step: int, lr: float, *options: Any, decoupled: bool) -> None:
    weight, gradient, mean, square = tensors
    beta1, beta2, eps, decay, corrects = options
    gradient = gradient if decoupled else gradient + decay * weight
    mean.lerp_(gradient.to(mean.dtype), 1 - beta1)
    square.lerp_(gradient.to(square.dtype).square(), 1 - beta2)
    first, second = (1 - beta**step if corrects else 1 for beta in (beta1, beta2))
    change = mean / first / ((square / second).sqrt() + eps)
    weight.sub_(change + decay * weight if decoupled else change, alpha=lr)


class _FusedAdam:
    def multi_tensor_adam(self, chunk: int, flag: Tensor, lists: Any, *options: Any) -> None:
        lr, beta1, beta2, eps, step, mode, corrects, decay = options
        gradients, *written = ([*group] for group in lists)
        changed = [tensor for group in written for tensor in group]
        launch("deepspeed::adam", gradients + changed, [] if card.real else changed)
        for gradient, *state in zip(gradients, *written, strict=True) if card.real else ():
            copies = mirrors([state[0], gradient, *state[1:]])
            with host.plain_torch():
                _adam(copies, step, lr, beta1, beta2, eps, decay, corrects, decoupled=bool(mode))
            for tensor, copy in zip(state, (copies[0], *copies[2:]), strict=True):
                adopt(tensor, copy)


class _CpuAdam:
    def create_adam(self, key: int, *options: Any) -> None:
        self._decoupled = bool(options[5])
        card.assume(_OFFLOADED)

    def adam_update(self, key: int, step: int, lr: float, *rest: Any) -> None:
        if card.real:
            _adam(rest[5:9], step, lr, *rest[:5], decoupled=self._decoupled)

    def destroy_adam(self, key: int) -> None:
        pass

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


_OPERATORS: dict[str, Callable[[], Any]] = {"fused_adam": _FusedAdam, "cpu_adam": _CpuAdam}


def _offload_to_nowhere(builders: Any) -> None:
    """Offloaded state is sixteen bytes for each parameter, which this machine need not have."""
    for name in ("empty", "zeros", "empty_like", "zeros_like"):
        replace_function(name, _hollowing(getattr(torch, name), name.endswith("_like")))
    Tensor.new_empty = _hollowing(Tensor.new_empty, is_like=True)  # type: ignore[method-assign]
    for name in _SCANS:
        setattr(Tensor, name, _sampling(getattr(Tensor, name)))
        replace_function(name, _sampling(getattr(torch, name)))


def _sampling(scan: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """DeepSpeed searches offloaded gradients for overflows, and one zero is as good as them all."""

    @functools.wraps(scan)
    def sampling(*args: Any, **kwargs: Any) -> Tensor:
        if args and hollow.is_hollow(args[0]) and _is_deepspeed(sys._getframe(1)):
            args = (args[0].new_zeros([1] * args[0].dim()), *args[1:])
        return scan(*args, **kwargs)

    return sampling


def _is_deepspeed(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith("deepspeed.")


def _hollowing(make: Callable[..., Tensor], is_like: bool) -> Callable[..., Tensor]:
    @functools.wraps(make)
    def factory(*args: Any, **kwargs: Any) -> Tensor:
        if _is_deepspeed(sys._getframe(1)):
            device = kwargs.get("device", args[0].device if is_like else "cpu")
            if str(getattr(device, "value", device)) == "cpu":  # its own enum, or a device
                form = make(*args, **kwargs | {"device": "meta", "pin_memory": False})
                if hollow.is_large(form.shape, form.dtype):
                    return hollow.like(form).requires_grad_(form.requires_grad)
        return make(*args, **kwargs)

    return factory
