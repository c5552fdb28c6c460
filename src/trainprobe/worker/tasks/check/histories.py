"""Follows each trainable tensor: its gradients, its optimizer, and whether it moves."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprobe.records.check_trials import Mark
from trainprobe.worker.hooks.hooks import Hooks
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.values import NARROW, dense, largest, mark

# A tensor learns once a step has moved this share of the elements that had a gradient. With
# updates far below their dtype's resolution, only the few elements next to zero still move.
ENOUGH_MOVED = 0.25
_SAMPLE = 1 << 16  # elements of a large tensor that are compared before and after a step
_WEIGHT_NAMES = (  # also as spectral_norm and weight_norm rename it
    "weight", "weight_orig", "weight_v", "parametrizations.weight.original",
    "parametrizations.weight.original1",
)  # fmt: skip


@dataclass(eq=False)
class Group:
    """An optimizer's parameter group."""

    optimizer: Optimizer
    rates: list[float] = field(default_factory=list)  # at each step
    peak: float = 0.0  # the highest rate that its schedule is known to reach


@dataclass(eq=False)
class History:
    weight: torch.Tensor
    name: str = ""
    owner: nn.Module | None = None  # the outermost module that has it
    sibling: "History | None" = None  # of a bias: its layer's weight
    start: Mark | None = None  # kept where no optimizer's step would show a change
    reached: bool = False  # backward gave it a gradient other than zero
    group: Group | None = None
    steps: int = 0  # of its optimizer, while it was trainable
    informed_steps: int = 0  # of those, the ones after some weight had moved
    gradient: float | None = None  # the largest at a step
    moved: float = 0.0  # the largest share in one step
    would_move: float = 0.0  # at the schedule's peak, by estimate
    size: float = 0.0

    @property
    def learns(self) -> bool:
        return self.moved >= ENOUGH_MOVED


class Histories(Listener):
    def __init__(self, hooks: Hooks) -> None:
        self.all: dict[int, History] = {}
        self.owners: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        self.stale_steps: dict[int, int] = {}  # in a row, with the last step's gradients still in
        self._hooks = hooks
        self._groups: dict[int, Group] = {}
        self._counts: dict[int, int] = {}
        self._seen: set[int] = set()
        self._is_current = False
        self._any_moved = False
        self._before: dict[int, list[tuple[History, Any, torch.Tensor, torch.Tensor]]] = {}
        self._sentinels: dict[int, tuple[torch.Tensor, list[bool]]] = {}

    @property
    def updates(self) -> int:
        """A program without an optimizer updates by hand, presumably after each backward."""
        return max(self._counts.values(), default=0 if self.optimizers else self._hooks.backwards)

    def name_of(self, weight: torch.Tensor) -> str:
        self._refresh()
        return self._history(weight).name or "a weight"

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        weight = next(model.parameters(), None)
        if with_gradients and weight is not None and id(weight) not in self._seen:
            self._seen.add(id(weight))
            self._is_current = False

    def backward_began(self, loss: torch.Tensor | None) -> None:
        for weight, cleared in self._sentinels.values():
            cleared.append(weight.grad is None or not largest(weight.grad))

    def backward_ended(self) -> None:
        self._refresh()
        for history in self.all.values():
            if not (history.reached or history.learns) and history.weight.grad is not None:
                history.reached = largest(history.weight.grad) != 0
                if history.reached and history.group is None:
                    history.start = mark(history.weight)

    def stepping(self, optimizer: Optimizer) -> None:
        weights = weights_of(optimizer)
        self._is_current &= all(id(weight) in self.all for weight in weights)
        self._refresh()
        self._before[id(optimizer)] = []
        for settings in filter(lambda settings: settings["params"], optimizer.param_groups):
            group = self._groups.setdefault(id(settings["params"][0]), Group(optimizer))
            group.rates.append(math.nan if settings.get("lr") is None else float(settings["lr"]))
            planned = (settings.get("initial_lr"), settings.get("max_lr"))
            planned = planned if any(planned) else (optimizer.defaults.get("lr"), None)
            group.peak = max(group.peak, *(float(rate or 0) for rate in planned))
            for weight in settings["params"]:
                history = self._history(weight)
                history.group = group
                if weight.requires_grad and not history.learns:
                    self._sample(history, optimizer)
        self._note_staleness(optimizer, weights)

    def stepped(self, optimizer: Optimizer) -> None:
        for history, rows, before, gradient in self._before.pop(id(optimizer), ()):
            pushed = gradient != 0
            moved = float((_rows(history.weight, rows) != before)[pushed].float().mean())
            history.moved = max(history.moved, moved)
            self._any_moved |= moved > 0
            if before.dtype in NARROW:
                share = _would_move(history, before[pushed], gradient[pushed])
                history.would_move = max(history.would_move, share)
        # By weight, because some programs build a new optimizer for every step or epoch.
        key = id(next(iter(weights_of(optimizer)), None))
        self._counts[key] = self._counts.get(key, 0) + 1

    def _sample(self, history: History, optimizer: Optimizer) -> None:
        weight = history.weight
        history.steps += 1
        history.informed_steps += self._any_moved
        if weight.grad is None or not weight.numel():
            return
        sizes = _as_rows(weight.grad).abs().amax(dim=1)
        history.gradient = max(history.gradient or 0.0, largest(sizes))
        if largest(sizes) > 0:
            wanted = max(_SAMPLE * len(sizes) // weight.numel(), 1)
            rows = sizes.topk(wanted).indices if wanted < len(sizes) else None
            before = _rows(weight, rows)
            history.size = largest(before)
            self._before[id(optimizer)].append((history, rows, before, _rows(weight.grad, rows)))

    def _note_staleness(self, optimizer: Optimizer, weights: list[torch.Tensor]) -> None:
        """Whether one of its gradients went uncleared from the last step to this one."""
        key = id(optimizer)
        _, cleared = self._sentinels.pop(key, (None, []))
        stale = bool(cleared) and not any(cleared)
        self.stale_steps[key] = self.stale_steps.get(key, 0) + 1 if stale else 0
        with_gradient = (w for w in reversed(weights) if w.grad is not None and largest(w.grad))
        if (sentinel := next(with_gradient, None)) is not None:
            self._sentinels[key] = (sentinel, [])

    def _history(self, weight: torch.Tensor) -> History:
        if id(weight) not in self.all:
            self.all[id(weight)] = History(weight)
        return self.all[id(weight)]

    def _refresh(self) -> None:
        """Find the tensors that an optimizer holds or that have a gradient, and name them."""
        if self._is_current:
            return
        self._is_current = True
        self.optimizers = [each for each in census.instances(Optimizer) if weights_of(each)]
        held = [weight for each in self.optimizers for weight in weights_of(each)]
        loose = [weight for weight in census.instances(nn.Parameter) if _has_gradient(weight)]
        involved = [*held, *loose, *(history.weight for history in self.all.values())]
        self.owners = census.labelled(census.in_order(census.outermost(), involved))
        for label, owner in reversed(self.owners.items()):
            self._name_weights(owner, label if len(self.owners) > 1 else "")
        variables = census.variables()
        for weight in involved:
            history = self._history(weight)
            nameless = f"a tensor of shape {list(weight.shape)}"
            history.name = history.name or variables.get(id(weight), nameless)

    def _name_weights(self, owner: nn.Module, prefix: str) -> None:
        named = dict(owner.named_parameters(prefix=prefix))
        for name, weight in named.items():
            history = self._history(weight)
            history.name, history.owner = name, owner
            if name.endswith("bias"):
                partners = (name.removesuffix("bias") + ending for ending in _WEIGHT_NAMES)
                if partner := next(filter(named.__contains__, partners), None):
                    history.sibling = self._history(named[partner])


def _has_gradient(weight: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.is_leaf and weight.grad is not None


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    tensor = dense(tensor)
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def _rows(tensor: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    table = _as_rows(tensor)
    return (table if rows is None else table[rows]).to("cpu", copy=True)


def _would_move(history: History, before: torch.Tensor, gradient: torch.Tensor) -> float:
    """The share that the peak rate would move. Optimizers other than SGD step by about the rate."""
    assert history.group is not None
    optimizer, step = history.group.optimizer, torch.tensor(history.group.peak)
    if isinstance(optimizer, torch.optim.SGD):
        step = step * gradient.float().abs() / max(1 - optimizer.defaults["momentum"], 0.01)
    after = (before.float() - step * gradient.sign()).to(before.dtype)
    return float((after != before).float().mean())
