"""The `update` check: which trainable tensors do not learn, and why."""

from collections import defaultdict
from fnmatch import fnmatchcase

from trainprobe.records.checks import Check, TensorFault
from trainprobe.records.wording import count, listed
from trainprobe.worker.observe.models import weights_of
from trainprobe.worker.tasks.check.histories import ENOUGH_MOVED, Histories, History
from trainprobe.worker.tasks.check.values import NARROW, dtype_name, mark

# Steps without a gradient before that counts. Zero-initialised layers hold back their
# neighbours' for a step, and randomly dropped layers miss some.
_CONVINCING_STEPS = 3
_ORDINARY_SIZE = 1e-4  # weights below this move under any learning rate, so they prove nothing
_NEGLIGIBLE = 1e-2  # a bias's gradient, as a share of its weight's, that is only rounding error

EXPLANATIONS = {
    "no-gradient": "No gradient reaches {names}. The loss does not depend on them: look for an "
    "unused layer, detach(), no_grad(), or reentrant checkpointing with frozen inputs.",
    "zero-gradient": "The gradient is always zero for {names}; weight decay alone is not "
    "learning. Look for dead activations, layers initialised to zero, or a factor of 0.",
    "cleared": "The gradient of {names} is cleared between backward() and step(). "
    "Call zero_grad() before backward() or after step().",
    "no-optimizer": "Trainable, with a gradient, but in no optimizer: {names}. Build the optimizer "
    "after the last change to the model and give it these, or freeze them.",
    "orphan": "The optimizer holds what no model uses, as when a layer is replaced after the "
    "optimizer is built: {names}.",
    "never-stepped": "The optimizer that holds {names} never takes a step. Call optimizer.step().",
    "zero-rate": "The learning rate stays 0 for {names}. "
    "Look at the rate, and at whether the scheduler is stepped.",
    "rounded": "The updates of {names} are rounded away in {dtype} at learning rate {rate:g}. "
    "Keep the weights in fp32 and use autocast, or raise the rate.",
    "unmoved": "step() leaves {names} unchanged: at learning rate {rate:g} the updates are "
    "rounded away in {dtype}, or the optimizer does not write them. Look at the rate.",
}
_OPEN = {
    "too-few": "The run was too short to judge {names}. Give it more steps, or raise --timeout.",
    "idle": "The optimizer of {names} had not been used yet. Raise --steps, or --ignore them.",
    "waiting": "The learning rate of {names} was still warming up, to a peak that is not known. "
    "Shorten the warm-up for this check, or raise --steps.",
    "compensated": "{names} barely moved in {dtype}, but this optimizer may carry the rounding "
    "error forward. Raise --steps to see whether they do move.",
}
_REMARKS = {
    "faint": "Gradients are too faint so far to move {names}.",
    "fixed-model": "In no optimizer, and in evaluation mode, so taken to be fixed: {names}. "
    "requires_grad_(False) would spare their gradients.",
}
_FINE = ("learns", "warming", "redundant")


class Update:
    """`finished` says that the program ended by itself, so nothing was going to change later."""

    def __init__(self, histories: Histories, ignore: tuple[str, ...], finished: bool) -> None:
        self._histories = histories
        self._finished = finished
        self._ignore = ignore
        self._held = {id(w) for each in histories.optimizers for w in weights_of(each)}
        every = histories.all.values()
        self._optimized = {id(h.owner) for h in every if id(h.weight) in self._held}
        self._moving = {id(h.group) for h in every if h.learns and h.size > _ORDINARY_SIZE}
        self._found: dict[str, list[History]] = defaultdict(list)
        for history in every:
            state = "learns" if history.learns else self._state(history)
            if state not in (*_FINE, "frozen") and self._is_ignored(history.name):
                state = "ignored"
            self._found[state].append(history)

    @property
    def has_doubts(self) -> bool:
        return any(state in self._found for state in (*EXPLANATIONS, *_OPEN))

    def faults(self) -> list[TensorFault]:
        return [TensorFault(h.name, state) for state in EXPLANATIONS for h in self._of(state)]

    def verdict(self) -> Check:
        steps = count(self._histories.updates, "update")
        if faults := self._sentences(EXPLANATIONS):
            unused = self._of("no-gradient") or self._of("zero-gradient")
            excuse = " If that is intended, pass --ignore PATTERN." if unused else ""
            return Check("update", "fail", f"{' '.join(faults)}{excuse} Seen over {steps}.")
        if max(self._histories.stale_steps.values(), default=0) >= _CONVINCING_STEPS - 1:
            detail = "Gradients are never cleared, so every step adds to all the earlier ones."
            return Check("update", "fail", f"{detail} Call zero_grad() once for each step.")
        if doubts := self._sentences(_OPEN):
            return Check("update", "skip", " ".join(doubts))
        if not (self._of("learns") or self._of("warming")):
            return Check("update", "skip", "No trainable tensor was left to check.")
        tallies = {
            "warming": "with gradients, still in warm-up",
            "redundant": "with no effect on the loss (a bias before a normalisation or softmax)",
            "frozen": "frozen",
            "ignored": "ignored",
        }
        rest = [f"{len(self._of(s))} {text}" for s, text in tallies.items() if self._of(s)]
        learning = count(len(self._of("learns")), "tensor")
        others = f" Others: {'; '.join(rest)}." if rest else ""
        return Check("update", "pass", f"Gradients moved {learning} within {steps}.{others}")

    def warnings(self) -> list[str]:
        names = [history.name for history in self._histories.all.values()]
        unused = [p for p in self._ignore if not any(_matches(name, p) for name in names)]
        return [*self._sentences(_REMARKS), *(f"--ignore {p} matches no tensor." for p in unused)]

    def _state(self, history: History) -> str:
        if history.group is None:
            return self._without_steps(history)
        if not history.steps:
            return "frozen"
        if not history.gradient:
            return self._without_gradient(history)
        if self._is_redundant(history):
            return "redundant"
        return self._without_movement(history)

    def _without_steps(self, history: History) -> str:
        held = id(history.weight) in self._held
        if not history.reached:  # such as a moving average, or a backbone under no_grad
            if not (held and history.weight.requires_grad):
                return "frozen"
            return "never-stepped" if self._finished else "idle"
        if mark(history.weight) != history.start:  # by hand, or from a master copy
            history.moved = 1.0
            return "learns"
        if held:
            enough = self._finished or self._histories.updates >= 4 * _CONVINCING_STEPS
            return "never-stepped" if enough else "too-few"
        owner = history.owner
        apart = self._held and id(owner) not in self._optimized
        if apart and owner is not None and not owner.training:  # such as a perceptual loss
            return "fixed-model"
        if not (self._held or self._finished or self._histories.updates > 1):
            return "too-few"
        if not self._held and history.sibling and history.sibling.learns:
            return "redundant"
        return "no-optimizer"

    def _without_gradient(self, history: History) -> str:
        if self._is_redundant(history):
            return "redundant"
        if history.reached:
            return "cleared" if history.steps >= 2 or self._finished else "too-few"
        if history.gradient is None and history.owner is None:
            return "orphan" if history.steps >= _CONVINCING_STEPS else "too-few"
        if history.gradient is None:
            return "no-gradient" if history.steps >= _CONVINCING_STEPS else "too-few"
        assert history.group is not None
        # While the rate is 0, a layer that began at zero keeps its neighbours' gradients there.
        steps = history.steps if all(history.group.rates) else history.informed_steps
        return "zero-gradient" if steps >= _CONVINCING_STEPS else "too-few"

    def _is_redundant(self, bias: History) -> bool:
        """If a layer's weight has a gradient and its bias none, what follows cancels the bias."""
        if bias.sibling is None or not bias.sibling.gradient or bias.gradient is None:
            return False
        return bias.gradient < _NEGLIGIBLE * bias.sibling.gradient

    def _without_movement(self, history: History) -> str:
        group = history.group
        assert group is not None
        first, last = group.rates[0], group.rates[-1]
        rising = last > first
        may_rise = not self._finished and first == last < group.peak
        if len(group.rates) < 2 and not group.rates[0]:
            return "too-few"
        if not any(group.rates):
            return "waiting" if may_rise else "zero-rate"
        if history.weight.dtype not in NARROW:
            if rising:
                return "warming"
            return "faint" if id(group) in self._moving else "waiting" if may_rise else "unmoved"
        if rising or may_rise:
            if history.would_move >= ENOUGH_MOVED:
                return "warming"
            if group.peak < max(group.rates):
                return "waiting"
        plain = type(group.optimizer).__module__.startswith("torch.optim")
        return "rounded" if plain else "compensated"

    def _is_ignored(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self._ignore)

    def _of(self, state: str) -> list[History]:
        return self._found.get(state, [])

    def _sentences(self, texts: dict[str, str]) -> list[str]:
        return [_fill(text, self._of(state)) for state, text in texts.items() if self._of(state)]


def _fill(text: str, found: list[History]) -> str:
    group = found[0].group
    rates = [] if group is None else group.rates
    warming = group is not None and rates[-1] > rates[0]
    rate = max(*rates, group.peak if group and warming else 0.0) if rates else 0.0
    names = listed([history.name for history in found])
    return text.format(names=names, dtype=dtype_name(found[0].weight.dtype), rate=rate)


def _matches(name: str, pattern: str) -> bool:
    """A shell pattern that matches any run of whole parts of the dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
