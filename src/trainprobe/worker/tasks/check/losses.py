"""Losses that run without complaint and teach the wrong thing, and the loss of each update."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener

_ELEMENTWISE = {
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div",
    "soft_margin_loss",
}  # fmt: skip
_BY_HAND = {
    "sub", "__sub__", "__rsub__", "rsub", "subtract", "mul", "__mul__", "__rmul__", "multiply",
}  # fmt: skip
_WANT_LOGITS = {"cross_entropy", "log_softmax", "binary_cross_entropy_with_logits"}
# Autograd's nodes, by the start of their names. The first only rearrange values.
_REARRANGE = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "TBackward",
    "Clone", "ToCopy", "Slice", "Select", "Index", "Alias", "Cat", "Stack", "MaskedSelect",
)  # fmt: skip
_AVERAGE = (
    *_REARRANGE, "MeanBackward0", "SumBackward0", "AddBackward", "SubBackward", "Rsub",
    "MulBackward", "DivBackward", "Neg", "Pow", "Abs", "Sqrt", "Where", "Clamp", "Minimum",
    "Maximum", "LinalgVectorNorm", "LogBackward", "Cosh",
)  # fmt: skip
_MOST_SUSPECTS = 64


class _Suspect(NamedTuple):
    """It is a fault only if the loss turns out to be made of it."""

    node: Any
    sentence: str
    through: tuple[str, ...] | None  # the only nodes that may lie between the two


class Losses(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.faults: dict[str, None] = {}
        self._hooks = hooks
        self._suspects: list[_Suspect] = []
        self._pending: list[float] = []
        self._by_optimizer: dict[int, list[float]] = {}

    @property
    def curve(self) -> list[float]:
        """Of the optimizer that stepped first, since a GAN's two losses are not comparable."""
        return next(iter(self._by_optimizer.values()), self._pending)

    def observe(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        name = getattr(func, "__name__", "")
        if name in _ELEMENTWISE or name in _BY_HAND:
            found = _broadcast(name, args, kwargs)
        elif name in _WANT_LOGITS or name == "nll_loss":
            found = _probabilities(name, args, kwargs)
        else:
            return None
        if found is None:
            return None
        place = f" at {site}" if (site := self._hooks.places.site()) else ""
        sentence, through = found[0].format(place=place), found[1]

        def note(result: Any) -> None:
            if (node := getattr(result, "grad_fn", None)) is not None:
                self._suspects.append(_Suspect(node, sentence, through))
                del self._suspects[:-_MOST_SUSPECTS]

        return note

    def backward_began(self, loss: torch.Tensor | None) -> None:
        suspects, self._suspects = self._suspects, []
        if loss is None:
            return
        reached = {through: set(_nodes(loss, through)) for through in {s.through for s in suspects}}
        self.faults |= {s.sentence: None for s in suspects if s.node in reached[s.through]}
        if loss.numel() == 1 and not loss.is_complex() and math.isfinite(value := loss.item()):
            self._pending.append(value)

    def stepped(self, optimizer: Optimizer) -> None:
        pending, self._pending = self._pending, []
        if pending:
            key = id(next(iter(optimizer.param_groups[0]["params"]), None))
            self._by_optimizer.setdefault(key, []).append(statistics.fmean(pending))


_Found = tuple[str, tuple[str, ...] | None] | None


def _broadcast(name: str, args: Any, kwargs: Any) -> _Found:
    pair = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)][:2]
    if len(pair) < 2 or any(t.is_nested for t in pair) or pair[0].shape == pair[1].shape:
        return None
    output, target = sorted(pair, key=lambda tensor: not tensor.requires_grad)
    if not output.requires_grad or (name in _BY_HAND and target.requires_grad):
        return None
    try:
        both = torch.broadcast_shapes(output.shape, target.shape)
    except RuntimeError:  # torch is about to say so
        return None
    if both.numel() <= output.numel() or output.numel() == 1:
        return None
    # Pairs that are wanted, as in a quantile loss, are spelt out with axes of one on both sides.
    is_twin = output.dim() != target.dim() and _long_axes(output) == _long_axes(target)
    if not (is_twin or (name in _ELEMENTWISE and kwargs.get("reduction") != "none")):
        return None
    sentence = (
        f"{name if name in _ELEMENTWISE else 'The loss'}{{place}} broadcasts outputs of shape "
        f"{list(output.shape)} against targets of shape {list(target.shape)} to {list(both)}, so "
        "each output is scored against other samples' targets. Give the two one shape, with "
        "squeeze(), unsqueeze() or view_as()."
    )
    return sentence, _AVERAGE if name in _BY_HAND else None


def _long_axes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _probabilities(name: str, args: Any, kwargs: Any) -> _Found:
    scores = args[0] if args else kwargs.get("input")
    if not isinstance(scores, torch.Tensor) or not scores.requires_grad or scores.is_nested:
        return None
    origins = {node.name() for node in _nodes(scores, _REARRANGE)}
    origins = {origin for origin in origins if not origin.startswith(_REARRANGE)}
    if name == "nll_loss":  # which also serves to pick each label's probability
        if origins != {"SoftmaxBackward0"} or kwargs.get("reduction") == "none":
            return None
        return (
            "nll_loss{place} expects log-probabilities, and is given the output of a softmax. "
            "Use log_softmax in its place."
        ), _AVERAGE
    if origins == {"SigmoidBackward0"} and name != "log_softmax":
        squash = "sigmoid"
    elif origins == {"SoftmaxBackward0"} or (name == "cross_entropy" and _adds_to_one(scores)):
        squash = "softmax"
    else:
        return None
    return (
        f"{name}{{place}} expects logits, and is given probabilities from a {squash}, which "
        f"flattens the gradients. Remove the {squash} before the loss."
    ), (*_AVERAGE, "NllLoss", "Gather", "SumBackward") if name == "log_softmax" else None


def _adds_to_one(scores: torch.Tensor) -> bool:
    """As a softmax that was written by hand does."""
    if scores.dim() < 2 or scores.shape[1] < 2 or scores.numel() < 4:
        return False
    rows = scores.detach()[:64].float()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-4).all())


def _nodes(tensor: torch.Tensor, through: tuple[str, ...] | None) -> Iterator[Any]:
    """Of its graph, as far as they can be reached by way of these."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if through is None or node.name().startswith(through):
                pending += [following for following, _ in node.next_functions]
