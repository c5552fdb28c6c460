"""Random state for the virtual GPU, kept in CPU generators."""

from typing import Any

import torch

from trainprobe.gpu.device.backend import DEVICE
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.disguise import translate

_Native: Any = torch._C.Generator


class _OnDevice(_Native):
    @property
    def device(self) -> torch.device:
        return card.device

    def __reduce__(self) -> Any:
        return _rebuild, (self.get_state(),)


def _rebuild(state: torch.Tensor) -> Any:
    return _OnDevice().set_state(state)


class _Chooser(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return _OnDevice() if translate(device) == DEVICE else _Native(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Native)

    def __getattr__(cls, name: str) -> Any:
        return getattr(_Native, name)


def install() -> None:
    card.generator = _OnDevice()
    torch.Generator = _Chooser("Generator", (), {"__module__": "torch"})  # type: ignore[misc, assignment]


def functions() -> dict[str, Any]:
    """The functions of torch.cuda.random."""

    def manual_seed(seed: int) -> None:
        card.generator.manual_seed(int(seed))

    def get_rng_state(device: Any = None) -> torch.Tensor:
        return card.generator.get_state()

    def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
        if not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() == get_rng_state().numel():
            card.generator.set_state(state)
        else:  # saved on a real GPU, whose state is a seed and an offset
            manual_seed(int.from_bytes(bytes(state[:7].tolist()), "little"))

    return {
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "seed": lambda: card.generator.seed() and None,
        "seed_all": lambda: card.generator.seed() and None,
        "initial_seed": lambda: card.generator.initial_seed(),
        "get_rng_state": get_rng_state,
        "get_rng_state_all": lambda: [get_rng_state()] * card.count,
        "set_rng_state": set_rng_state,
        "set_rng_state_all": lambda states: set_rng_state(list(states)[card.device.index or 0]),
    }
