"""Switching on activation checkpointing for any model."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from trainprobe.errors import UsageError

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def enable_checkpointing(model: nn.Module) -> None:
    """Use the switches of transformers and timm, or else wrap the model's repeated blocks."""
    if _use_own_switches(model):
        return
    blocks = repeated_blocks(model)
    if not blocks:
        raise UsageError(
            f"--checkpointing found no repeated blocks in {type(model).__name__}. "
            "Call torch.utils.checkpoint in the model's forward instead."
        )
    for block in blocks:  # replacing forward keeps the names in state_dict
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost composite modules whose class occurs more than once."""
    counts = Counter(type(module) for module in model.modules())

    def named_block(module: nn.Module) -> bool:
        return type(module) not in _CONTAINERS and counts[type(module)] > 1

    def plain_block(module: nn.Module) -> bool:
        inner = any(type(child) in _CONTAINERS for child in module.children())
        return type(module) is nn.Sequential and not inner

    for is_block in (named_block, plain_block):
        blocks = list(dict.fromkeys(_outermost(model, is_block)))
        if len(blocks) > 1:
            return blocks
    return []


def _outermost(parent: nn.Module, is_block: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in parent.children():
        composite, weights = list(child.children()), list(child.parameters())
        if is_block(child) and composite and weights:
            yield child
        else:
            yield from _outermost(child, is_block)


def _use_own_switches(module: nn.Module) -> bool:
    if getattr(module, "supports_gradient_checkpointing", False):
        for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):
            if enable := getattr(module, name, None):  # transformers renamed it
                enable({"use_reentrant": False})
                return True
    if switch := getattr(module, "set_grad_checkpointing", None):
        try:
            switch(True)
        except (AssertionError, NotImplementedError):  # timm's ways of saying unsupported
            return False
        return True
    switched = [_use_own_switches(child) for child in module.children()]
    return any(switched)
