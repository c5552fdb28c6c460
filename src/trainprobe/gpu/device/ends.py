"""Sizes that guessed values decide, and the two ends of their range.

Each place is pushed to its end by itself, so under "most" a mask and its opposite both select
everything. A verdict that is the same at both ends does not rest on the guess.
"""

import enum
from typing import Any, Literal

import torch

from trainprobe.gpu.device import host, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.plans import CallPlan
from trainprobe.gpu.device.tensors import BLANK, Layout, buffer_of
from trainprobe.gpu.device.values import Node, Ref

End = Literal["typical", "fewest", "most"]

# Programs fail on none (no gradient, no maximum) and on one (squeeze, batch norm).
_FEWEST = 2

end: End = "typical"


class Origin(enum.Enum):
    """How guessed integers or truth values came about."""

    MASK = enum.auto()  # by comparing guesses with a threshold
    COUNT = enum.auto()  # by counting such a mask
    PLACED = enum.auto()  # by writing at given positions, or from a size that is at its end


def set_end(chosen: End) -> None:
    """Choose the sizes that guesses give from now on. It lasts until it is set again."""
    global end
    end = chosen


def origin_of(tensor: torch.Tensor) -> Origin | None:
    node = None if tensor.is_cpu else buffer_of(tensor).node
    return None if node is None or node is BLANK else node.origin


def trace(node: Node, plan: CallPlan, inputs: list[Ref]) -> None:
    """Note the origin of a guess that holds no floats. A count's input is moved to the end."""
    found = {ref.node.origin for ref in inputs if not ref.node.exact}
    role = plan.rules.role
    if role in ("orders", "matches") and plan.elements > 1:
        node.origin = Origin.MASK if role == "orders" or _picks_a_class(inputs) else None
    elif Origin.MASK in found and role == "counts":
        node.origin = Origin.COUNT
        if end != "typical":
            inputs[0] = _extreme_mask(inputs[0])
    elif Origin.COUNT in found:
        node.origin = Origin.COUNT
    elif Origin.MASK in found:
        is_mask = role == "converts" or all(ref.dtype == torch.bool for ref in inputs[:1])
        node.origin = Origin.MASK if is_mask else None
    elif role == "places" or found == {Origin.PLACED}:
        node.origin = Origin.PLACED


def _picks_a_class(inputs: list[Ref]) -> bool:
    """Equal floats are a test for NaN or infinity, and two tensors that agree are an accuracy."""
    return not inputs[0].dtype.is_floating_point and not any(ref.shape for ref in inputs[1:])


def selected(total: int) -> int:
    """How many of a guessed mask's elements are true at the chosen end."""
    return total if end == "most" else min(total, _FEWEST)


def _extreme_mask(ref: Ref) -> Ref:
    with host.plain_torch():
        if end == "most":
            mask = torch.ones((), dtype=ref.dtype, device="cpu").expand(ref.shape)
        else:
            size = Layout.of(torch.empty(ref.shape, dtype=ref.dtype, device="meta"))
            mask = host.view(host.zeros(size.nbytes), ref.dtype, size.shape, size.stride, 0)
            mask.view(-1)[:_FEWEST] = 1
    storage = mask.untyped_storage()
    node = values.known(storage, exact=False)
    return Ref(node, 0, storage.nbytes(), ref.shape, mask.stride(), 0, ref.dtype)


def moves(tensors: list[torch.Tensor]) -> bool:
    """Whether a size that these decide is to be pushed to the end."""
    return end != "typical" and any(
        not values.is_exact(tensor) and origin_of(tensor) not in (Origin.PLACED, Origin.COUNT)
        for tensor in tensors
    )


def install() -> None:
    index = torch.Tensor.__index__

    def __index__(tensor: Any) -> int:
        number = index(tensor)
        if type(tensor) is torch.Tensor and not values.is_exact(tensor):
            card.guessed("shape", "Tensor.__index__")
        return number

    torch.Tensor.__index__ = __index__  # type: ignore[method-assign, assignment]
