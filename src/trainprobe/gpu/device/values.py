"""The values of virtual tensors.

Each call leaves a `Node`: the operator, and frozen references to its inputs. The fast path
computes a node only when the program asks for a value. Layers that are too costly, or whose
inputs are already guesses, keep no recipe; they are filled with plausible numbers on demand.
With real values every node is computed at once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from trainprobe.gpu.device import host, plausible
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.plans import CallPlan
from trainprobe.gpu.device.tensors import BLANK, Layout, buffer_of
from trainprobe.gpu.nested import each

LIMIT = 1 << 25  # elements in the largest tensor that is computed for the sake of a decision
CHEAP = 1 << 20  # and for the sake of a number that is probably just printed
_GUARDS = ("aten::isnan", "aten::eq", "aten::ne")  # what isnan, isinf and isfinite come to
_GUARDED = 1 << 12  # elements


class Node:
    """The contents of the storages that one call produced or changed."""

    __slots__ = (
        "call", "depth", "exact", "inputs", "is_loss", "origin", "plan", "seed", "storages",
        "widest",
    )  # fmt: skip

    def __init__(self, plan: CallPlan | None, exact: bool) -> None:
        self.plan = plan
        self.exact = exact  # no guess has gone into it
        self.call: Any = None  # (args, kwargs), with a Ref for each virtual tensor
        self.inputs: list[Ref] = []  # one for each tensor argument
        self.storages: dict[int, Any] = {}  # on the CPU, once they exist
        self.seed = 0
        self.widest = 0  # elements in the largest tensor that computing it would touch
        self.depth = 0  # calls in the longest chain of recipes that ends here
        self.is_loss = False  # a total of guesses, with a gradient
        self.origin: Any = None  # of guessed integers; see ends.Origin

    def drop_recipe(self, exact: bool) -> None:
        self.call, self.inputs, self.exact, self.widest, self.depth = None, [], exact, 0, 0


class Ref(NamedTuple):
    """A tensor as it was at one moment."""

    node: Node
    slot: int
    nbytes: int  # of the whole storage
    shape: Any
    stride: Any
    offset: int
    dtype: torch.dtype
    conjugate: bool = False

    def over(self, storage: Any) -> torch.Tensor:
        view = host.view(storage, self.dtype, self.shape, self.stride, self.offset)
        return view.conj() if self.conjugate else view


def freeze(tensor: torch.Tensor) -> Ref:
    if tensor.is_cpu:
        copy = tensor.detach() if card.real else tensor.detach().clone()
        node, slot, nbytes = known(copy.untyped_storage()), 0, copy.untyped_storage().nbytes()
        tensor = copy
    else:
        buffer = buffer_of(tensor)
        if buffer.node is None or buffer.node is BLANK:  # later reads must agree with this one
            buffer.node, buffer.index = Node(None, buffer.node is BLANK), 0
        node, slot, nbytes = buffer.node, buffer.index, buffer.nbytes
    dtype = tensor.dtype
    conjugate = dtype.is_complex and tensor.is_conj()
    offset = int(tensor.storage_offset())
    fields = node, slot, nbytes, tensor.shape, tensor.stride(), offset, dtype, conjugate
    return tuple.__new__(Ref, fields)  # skips a call in Python, for every argument of every call


def known(storage: Any, exact: bool = True) -> Node:
    node = Node(None, exact)
    node.storages[0] = storage
    return node


def hold(tensor: torch.Tensor, storage: Any, exact: bool = True) -> None:
    """Give a virtual tensor's whole storage the contents of one on the CPU."""
    buffer = buffer_of(tensor)
    buffer.node, buffer.index = known(storage, exact), 0


def assign(tensor: torch.Tensor, values: torch.Tensor, exact: bool) -> None:
    """Give a new virtual tensor the values of a CPU tensor."""
    hold(tensor, host.stored(values, Layout.of(tensor)), exact)


def forget(tensor: torch.Tensor) -> None:
    buffer_of(tensor).node = None


def is_exact(tensor: torch.Tensor) -> bool:
    if tensor.is_cpu:
        return True
    node = buffer_of(tensor).node
    return node is BLANK or (node is not None and node.exact)


def read(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The tensor's values on the CPU, not to be changed, and whether they are exact."""
    if card.on_read is not None:
        card.on_read(tensor)
    ref = freeze(tensor)
    if ref.slot in ref.node.storages or (
        ref.node.call is None and ref.nbytes == ref.dtype.itemsize
    ):
        return ref.over(_storage(ref)), ref.node.exact  # no arithmetic, so modes do no harm
    with host.plain_torch():
        _settle(ref)
        return ref.over(_storage(ref)), ref.node.exact


def is_cheap(tensor: torch.Tensor) -> bool:
    """Whether reading it would take next to no time."""
    buffer = buffer_of(tensor)
    node, size = buffer.node, buffer.nbytes // tensor.dtype.itemsize
    if node is None or node is BLANK:
        return size <= CHEAP
    return buffer.index in node.storages or max(node.widest, size) <= CHEAP


def _settle(ref: Ref) -> None:
    _guess_losses(ref.node)
    settle(ref.node)


def _guess_losses(last: Node) -> None:
    """Noise would stop a program early, so a loss on its way to a single number is made up.

    A total that goes back into a larger tensor, as when probabilities are normalised, is not.
    """
    pending, seen = [last], set()
    while pending:
        node = pending.pop()
        if node.call is None or node in seen:
            continue
        seen.add(node)
        if node.is_loss:
            node.drop_recipe(exact=False)
        elif node.plan is not None and node.plan.elements <= 1:
            pending.extend(ref.node for ref in node.inputs)


def settle(last: Node) -> None:
    """Compute what a node depends on, then itself. Graphs are too deep for recursion."""
    pending = [last]
    while pending:
        node = pending[-1]
        if node.call is None:
            pending.pop()
        elif _too_large(node) or _only_asks_if_finite(node):
            _give_up(node)
        elif waiting := [r.node for r in node.inputs if r.node.call is not None]:
            pending.extend(waiting)
        else:
            try:
                compute(node)
            except Exception as error:  # guessed indices out of range, or no kernel for the CPU
                host.raise_if_ours(error, node.plan.name if node.plan else "")
                _give_up(node)


def _too_large(node: Node) -> bool:
    assert node.plan is not None
    sizes = [r.nbytes // r.dtype.itemsize for r in node.inputs if r.slot not in r.node.storages]
    return max([node.plan.elements, *sizes]) > LIMIT


def _only_asks_if_finite(node: Node) -> bool:
    """Guesses always are, so a guard against NaN need not make up a model's worth of them."""
    assert node.plan is not None
    if node.exact or node.plan.elements <= _GUARDED or node.plan.name not in _GUARDS:
        return False
    first, *other = node.call[0]
    return not other or other[0] in (first, math.inf)


def _give_up(node: Node) -> None:
    """Replace the recipe by a guess. Truth values follow what typical elements would give."""
    assert node.plan is not None
    outputs = node.plan.outputs
    if len(outputs) == 1 and outputs[0].dtype == torch.bool:
        truth = bool(_typical(node, torch.bool, depth=8))
        node.storages[0] = torch.full((outputs[0].nbytes,), truth, device="cpu").untyped_storage()
    node.drop_recipe(exact=False)


def _typical(node: Node, dtype: torch.dtype, depth: int) -> torch.Tensor:
    """One element of a node's result, from one element of each input."""

    def shrink(ref: Ref) -> torch.Tensor:
        if ref.slot in ref.node.storages and 0 not in ref.shape:
            element = ref.over(_storage(ref))[(0,) * len(ref.shape)].clone()
        else:
            element = _typical(ref.node, ref.dtype, depth - 1)
        return element.reshape([1] * len(ref.shape))

    if node.plan is not None and node.call is not None and depth:
        try:
            args, kwargs = each(Ref, shrink, node.call)
            result = node.plan.op(*args, **kwargs)
            if isinstance(result, torch.Tensor) and result.numel():
                return result.flatten()[0].to(dtype)
        except Exception as error:  # the operator needs its real shapes
            host.raise_if_ours(error, node.plan.name)
    return torch.ones((), dtype=dtype, device="cpu")


def _storage(ref: Ref) -> Any:
    """The storage of a settled node, made up if it has none."""
    node = ref.node
    if ref.slot not in node.storages:
        if node.exact:
            node.storages[ref.slot] = host.zeros(ref.nbytes)
        else:
            scale = node.plan.rules.guess_scale if node.plan else 1.0
            node.storages[ref.slot] = plausible.storage(ref.nbytes, ref.dtype, scale)
    return node.storages[ref.slot]


def compute(node: Node) -> None:
    plan = node.plan
    assert plan is not None
    storages = [_storage(ref) for ref in node.inputs]
    if not card.real:  # other nodes may still need the values from before the write
        copies = {id(storages[i]): storages[i].clone() for i in plan.written}
        storages = [copies.get(id(storage), storage) for storage in storages]
    views = [ref.over(storage) for ref, storage in zip(node.inputs, storages, strict=True)]
    supply = iter(views)
    args, kwargs = each(Ref, lambda ref: next(supply), node.call)
    with host.plain_torch(), _random_state(node, kwargs):
        results = host.call(plan, args, kwargs, views)
        node.exact = all(ref.node.exact for ref in node.inputs)
        if not node.exact:  # a guess must not look like a run that has diverged
            results = [_healthy(r) if r.is_floating_point() else r for r in results]
        products = [host.stored(r, layout) for r, layout in zip(results, plan.outputs, strict=True)]
    node.storages = dict(enumerate(products + [storages[i] for i in plan.written]))
    node.drop_recipe(node.exact)


def _healthy(result: torch.Tensor) -> torch.Tensor:
    """Infinities mask scores, but a single one comes of dividing by a guessed count."""
    return result.masked_fill(result != result if result.dim() else ~result.isfinite(), 1)


@contextmanager
def _random_state(node: Node, kwargs: dict[str, Any]) -> Iterator[None]:
    """Let a random operator draw what it would have drawn when it was called."""
    assert node.plan is not None
    if not node.plan.random or (card.real and not card.own_generator):
        yield
        return
    cpu = torch.default_generator
    before = cpu.get_state()
    if card.real:
        cpu.set_state(card.generator.get_state())
    else:
        cpu.manual_seed(node.seed)
        if "generator" in kwargs:
            kwargs["generator"] = None
    try:
        yield
    finally:
        if card.real:
            card.generator.set_state(cpu.get_state())
        cpu.set_state(before)
