"""Training that goes on in evaluation mode, because a validation left the model in it.

A model that is put in evaluation mode on purpose is trained next. One that is left in it by
mistake has been evaluated in between.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from trainprobe.records.site import Site
from trainprobe.records.wording import listed
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.tasks.check import census

_DROPOUTS = (
    nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout,
)  # fmt: skip
_CONVINCING = 2  # updates


@dataclass(eq=False)
class _Model:
    module: nn.Module
    has_trained: bool = False  # in training mode
    is_fixed: bool = False  # it was put in evaluation mode on purpose
    drops: bool = False  # it calls dropout as a function
    calls: int = 0  # with gradients, since the last update
    usual_calls: int | None = None
    # Since it was last told to evaluate:
    was_evaluated: bool = False
    updates: int = 0
    rounds: int = 0  # of evaluation and then training, from the line that first switched it


class Modes(Listener):
    def __init__(self, watcher: Watcher) -> None:
        self.faults: dict[str, None] = {}
        self._watcher = watcher
        self._models: dict[int, _Model] = {}
        self._running: _Model | None = None
        self._switches: dict[int, tuple[Site | None, Site | None]] = {}  # the first and the last
        self._site: list[Site | None] = []  # of the outermost call of train()
        watcher.hooks.replace(nn.Module, "train", self._train)
        original = functional.dropout
        watcher.hooks.replace(functional, "dropout", self._dropout)
        vars(functional.dropout)["__prepare_scriptable__"] = lambda: original

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        model = census.unwrapped(model)
        known = self._running = self._models.get(id(model))
        if known is None and next(model.parameters(), None) is not None:
            known = self._running = self._models[id(model)] = _Model(model)
        if known is not None:
            known.calls += with_gradients
            known.was_evaluated |= not (with_gradients or model.training)

    def stepping(self, optimizer: Optimizer) -> None:
        for known in self._models.values():
            if known.calls and known.module.training:
                known.has_trained, known.is_fixed = True, False
                known.usual_calls, known.calls = known.usual_calls or known.calls, 0
            elif known.calls and known.updates <= _CONVINCING and _moves(optimizer, known.module):
                self._trained_in_evaluation_mode(known)

    def _trained_in_evaluation_mode(self, known: _Model) -> None:
        calls, known.calls = known.calls, 0
        known.updates += 1
        first, last = self._switches.get(id(known.module), (None, None))
        if known.updates == 1:  # a validation may have forgotten no_grad()
            known.was_evaluated |= calls > (known.usual_calls or calls)
            known.is_fixed |= not known.was_evaluated
            known.rounds += first == last
        is_mistake = not known.is_fixed and (known.has_trained or known.rounds > 1)
        if is_mistake and known.updates == _CONVINCING and (kinds := _affected(known)):
            name, place = type(known.module).__name__, f" at {last}" if last else ""
            self.faults[
                f"From {self._watcher.pacer.position()}, {name} trains with its {listed(kinds)} "
                f"in evaluation mode: eval(){place} is never undone after the validation. Call "
                "train() when the validation ends, or at the start of each epoch."
            ] = None
            known.is_fixed = True  # once is enough

    def _train(self, train: Any, module: nn.Module, mode: bool = True) -> Any:
        self._site.append(self._site[-1] if self._site else self._watcher.places.site())
        try:
            if not mode:
                site = self._site[-1]
                first = site if module.training else self._switches.get(id(module), (None,))[0]
                self._switches[id(module)] = first, site
                if known := self._models.get(id(module)):
                    known.was_evaluated, known.updates, known.calls = False, 0, 0
            return train(module, mode)
        finally:
            self._site.pop()

    def _dropout(self, dropout: Any, input: Any, p: float = 0.5, *rest: Any, **more: Any) -> Any:
        is_off = not more.get("training", rest[0] if rest else True)
        if is_off and self._running is not None and self._watcher.hooks.is_inside_step():
            self._running.drops |= isinstance(p, float) and p > 0
        return dropout(input, p, *rest, **more)


def _moves(optimizer: Optimizer, model: nn.Module) -> bool:
    own = {id(weight) for weight in model.parameters() if weight.requires_grad}
    return any(id(weight) in own for weight in weights_of(optimizer))


def _affected(known: _Model) -> list[str]:
    """Nothing, if any such layer is still training: then the rest were chosen by the program."""
    kinds = {"dropout"} if known.drops else set()
    for part in known.module.modules():
        rate = getattr(part, "p" if isinstance(part, _DROPOUTS) else "dropout", 0)
        is_norm = getattr(part, "track_running_stats", False) is True
        if is_norm or (isinstance(rate, float) and rate > 0):
            if part.training:
                return []
            kinds.add("batch norm" if is_norm else "dropout")
    return sorted(kinds)
