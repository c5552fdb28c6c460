"""Notes how each call's values could be computed, where that is worth remembering."""

from typing import Any

import torch

from trainprobe.gpu.device import ends, host, values
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.plans import CallPlan
from trainprobe.gpu.device.tensors import BLANK, buffer_of
from trainprobe.gpu.device.values import CHEAP, Node, Ref, freeze, is_exact
from trainprobe.gpu.nested import each

DEPTH = 128  # calls in the longest chain of recipes, so that a running total takes flat memory
_CHEAP_NORM = 1 << 14  # elements


def record(
    plan: CallPlan, args: Any, kwargs: Any, tensors: list[torch.Tensor], outputs: list[torch.Tensor]
) -> None:
    """Note where the values of a call's outputs, and of the arguments it writes, come from."""
    node = Node(plan, False)
    if card.real:
        _keep(node, plan, args, kwargs, tensors)
        values.compute(node)
    elif plan.blends and _are_untouched_guesses(tensors):
        first = buffer_of(tensors[0]).node
        node.plan = first and first.plan  # whose rule says how widely the guess is spread
    elif not (plan.opaque or (plan.needs_exact and not all(map(is_exact, tensors)))):
        _keep(node, plan, args, kwargs, tensors)
        if node.depth > DEPTH:
            _shorten(node, outputs or [tensors[position] for position in plan.written])
    slot = 0
    for tensor in outputs:
        buffer = buffer_of(tensor)
        buffer.node, buffer.index = node, slot
        slot += 1
    for position in plan.written:
        buffer = buffer_of(tensors[position])
        buffer.node, buffer.index = node, slot
        slot += 1


def _are_untouched_guesses(tensors: list[torch.Tensor]) -> bool:
    """Whether nothing at all is known of their values, not even what was made up for a read."""
    for tensor in tensors:
        if tensor.is_cpu:
            return False
        node = buffer_of(tensor).node
        if node is not None and (node is BLANK or node.exact or node.call or node.storages):
            return False
    return True


def _keep(node: Node, plan: CallPlan, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> None:
    inputs = list(map(freeze, tensors))
    if plan.integral and not card.real and not all(ref.node.exact for ref in inputs):
        ends.trace(node, plan, inputs)
    exact, widest, depth = True, plan.elements, 0
    for ref in inputs:
        source = ref.node
        exact = exact and source.exact
        if ref.slot not in source.storages:
            widest = max(widest, source.widest, ref.nbytes // ref.dtype.itemsize)
            if source.depth > depth:
                depth = source.depth
    if plan.scalar and not exact and not card.real:
        if widest > (_CHEAP_NORM if plan.rules.is_norm else CHEAP):
            return  # a long way to a number that means nothing
        node.is_loss = plan.rules.totals and any(tensor.requires_grad for tensor in tensors)
    node.call, node.inputs = _call_with(inputs, plan, args, kwargs), inputs
    node.exact, node.widest, node.depth = exact, widest, depth + 1
    if plan.random and not card.real:
        node.seed = host.draw_seed(kwargs.get("generator") or card.generator)


def _call_with(inputs: list[Ref], plan: CallPlan, args: Any, kwargs: Any) -> Any:
    if plan.tensors_lead:
        return (*inputs, *args[len(inputs) :]), kwargs
    supply = iter(inputs)
    return each(torch.Tensor, lambda tensor: next(supply), (args, kwargs))


def _shorten(node: Node, results: list[torch.Tensor]) -> None:
    """End a chain: with its values if they are exact and cheap, or else with a guess."""
    if node.exact and node.widest <= CHEAP:
        with host.plain_torch():
            values.settle(node)
        return
    node.drop_recipe(exact=False)
    if len(results) == 1 and buffer_of(results[0]).nbytes == 8 and results[0].dtype == torch.int64:
        one = torch.ones(1, dtype=torch.int64, device="cpu")
        node.storages[0] = one.untyped_storage()  # a running count, which programs divide by
