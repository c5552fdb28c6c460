"""Follows each optimizer's learning rate, and runs its scheduler on where the run was thinned."""

import copy
import functools
import math
import time
import warnings
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from trainprobe.records.activity import Activity
from trainprobe.records.site import Site
from trainprobe.worker.hooks.listener import Listener
from trainprobe.worker.observe.watcher import Watcher
from trainprobe.worker.pace import branches
from trainprobe.worker.tasks.check import census
from trainprobe.worker.tasks.check.values import brief

_MOST_OPTIMIZERS = 4
_SLACK = 0.2
_SECONDS = 2.0  # for running a scheduler on
_ONE_BY_ONE = 3_000  # of its steps; then it takes longer strides, if it can
_STRIDES = 2_000
_STATELESS = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_WITH_FORMULA = (
    lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR, lr_scheduler.LinearLR, lr_scheduler.PolynomialLR,
)  # fmt: skip
_now = time.process_time


@dataclass
class Curve:
    """The highest rate of an optimizer's groups, at each step of the real run where it changes."""

    name: str
    points: list[tuple[int, float]] = field(default_factory=list)
    end: int = 0  # the steps that it covers
    exact_until: int = 0  # no loop had been thinned
    planned_peak: float = 0.0  # that its scheduler, or else its optimizer, was given
    scheduler: str = ""
    site: Site | None = None  # where that is stepped
    gap: float | None = None  # updates from one of its steps to the next; None if it takes none
    first_evaluation: float = math.inf  # the step
    is_projected: bool = False
    slack: float = 0.0  # the share by which the length of the run may be overestimated
    is_partial: bool = False  # the run goes on, for a time that is not known
    follows_scores: bool = False
    error: str = ""  # that the scheduler raises at the end

    @property
    def is_known(self) -> bool:
        """Whether thinning can have made no difference to it."""
        return self.is_projected or self.exact_until == self.end

    def add(self, step: int, rate: float) -> None:
        if not self.points or not math.isclose(rate, self.points[-1][1], rel_tol=1e-13):
            self.points.append((step, rate))
        self.end = step + 1

    def exact_part(self) -> "Curve":
        points = [point for point in self.points if point[0] < self.exact_until]
        return replace(self, points=points, end=self.exact_until, is_partial=True)


@dataclass(eq=False)
class _Followed:
    optimizer: Optimizer
    curve: Curve
    schedulers: list[Any]
    copies: Any = None  # of the optimizer's groups and the schedulers, at its first update
    calls: list[tuple[int, int]] = field(default_factory=list)  # the step, and which scheduler
    last_call: int = 0
    is_regular: bool = True


class Rates(Listener):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._followed: dict[int, _Followed] = {}
        self._watched: set[type] = set()
        self._depth = 0

    def called(self, model: nn.Module, args: Any, kwargs: Any, with_gradients: bool) -> None:
        for followed in self._followed.values() if not (with_gradients and model.training) else ():
            followed.curve.first_evaluation = min(
                followed.curve.first_evaluation, followed.curve.end
            )

    def stepping(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._followed and len(self._followed) < _MOST_OPTIMIZERS:
            self._followed[id(optimizer)] = self._meet(optimizer)
        if (followed := self._followed.get(id(optimizer))) and (
            rate := _rate(optimizer)
        ) is not None:
            followed.curve.add(self._watcher.pacer.position().step, rate)
            if not self._watcher.activity.shortened:
                followed.curve.exact_until = followed.curve.end

    def curves(self, steps: int | None) -> list[Curve]:
        """`steps` are those of the whole real run, if that is known."""
        found = []
        for followed in self._followed.values():
            curve, calls = followed.curve, followed.calls
            moments = sorted({step for step, _ in calls})
            if moments:
                span = moments[-1] - moments[0] or moments[0] - curve.points[0][0]
                curve.gap = span / max(len(moments) - 1, 1)
            is_last = curve.end >= self._watcher.pacer.position().step - 1
            end = max(steps or 0, curve.end) if is_last or self._is_beside(curve) else curve.end
            is_cut = curve.exact_until < end
            curve.slack = _SLACK * (is_cut and not _is_counted(self._watcher.activity))
            if is_cut and branches.may_turn(max(curve.exact_until / 2, 2), curve.site):
                found.append(curve.exact_part())  # thinning has held back the counter in question
            else:
                found.append((is_cut and _projected(followed, end)) or curve)
        return [curve for curve in found if curve.points]

    def _is_beside(self, curve: Curve) -> bool:
        """Whether no other optimizer takes over from it, as in the next stage or fold."""
        others = (each.curve for each in self._followed.values() if each.curve.points)
        is_replaced = any(other.points[0][0] >= curve.end for other in others)
        return not is_replaced and len(self._followed) < _MOST_OPTIMIZERS

    def _meet(self, optimizer: Optimizer) -> _Followed:
        groups = optimizer.param_groups
        schedulers = [
            each
            for each in census.instances(LRScheduler)
            if getattr(vars(each).get("optimizer"), "param_groups", None) is groups
        ]
        planned = [group.get("max_lr") or group.get("initial_lr") for group in groups]
        planned = planned if any(planned) else [optimizer.defaults.get("lr")]
        curve = Curve(type(optimizer).__name__, planned_peak=max(float(p or 0) for p in planned))
        curve.follows_scores = any(
            isinstance(each, lr_scheduler.ReduceLROnPlateau) for each in schedulers
        )
        curve.scheduler = type(schedulers[-1]).__name__ if schedulers else ""
        for kind in {type(each) for each in schedulers} - self._watched:
            self._watched.add(kind)
            self._watcher.hooks.replace(kind, "step", self._step)
        return _Followed(optimizer, curve, schedulers, _copied(optimizer, schedulers))

    def _step(self, step: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        for followed in self._followed.values() if not self._depth else ():
            if any(each is scheduler for each in followed.schedulers):
                curve, position = followed.curve, self._watcher.pacer.position().step
                if not followed.calls:
                    curve.scheduler, curve.site = (
                        type(scheduler).__name__,
                        self._watcher.places.site(),
                    )
                followed.is_regular &= all(each is None for each in (*args, *kwargs.values()))
                followed.last_call = position
                if not self._watcher.activity.shortened or _is_by_epoch(followed):
                    followed.calls.append((position, followed.schedulers.index(scheduler)))
        self._depth += 1
        try:
            return step(scheduler, *args, **kwargs)
        finally:
            self._depth -= 1


def _is_counted(activity: Activity) -> bool:
    """Whether each iteration that was left out is known to be one update."""
    cut = [loop for loop in activity.loops if loop.cut and loop.trains]
    inner = [loop for loop in cut if not any(other.parent is loop for other in cut)]
    is_one_each = all(loop.updates == loop.ran for loop in inner)
    return is_one_each and activity.epochs is None and activity.stopped_at is None


def _is_by_epoch(followed: _Followed) -> bool:
    """Then its first steps count, even if the epochs before them were thinned."""
    return len({step for step, _ in followed.calls}) < 3


def _rate(optimizer: Any) -> float | None:
    rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
    rates = [float(rate) for rate in rates if not isinstance(rate, complex)]
    return max(rates) if rates and all(map(math.isfinite, rates)) else None


def _copied(optimizer: Optimizer, schedulers: list[Any]) -> Any:
    """Without the weights, and without whatever the schedulers' functions belong to."""
    hollow = object.__new__(type(optimizer))
    vars(hollow).update(vars(optimizer))
    hollow.param_groups = [
        {name: [] if name == "params" else copy.copy(value) for name, value in group.items()}
        for group in optimizer.param_groups
    ]
    copies = {id(each): copy.copy(each) for each in schedulers}
    for each in copies.values():
        for name, value in vars(each).items():
            if type(value) is list:
                vars(each)[name] = [copies.get(id(part), part) for part in value]
            else:
                vars(each)[name] = copies.get(id(value), value)
        each.optimizer = hollow
    return hollow, list(copies.values())


def _projected(followed: _Followed, end: int) -> Curve | None:
    """None unless the schedulers step at a steady pace, and alone explain the rates seen."""
    seen, calls = followed.curve, followed.calls
    moments = sorted({step for step, _ in calls})
    if not (seen.gap and followed.is_regular and len(moments) > 1):
        return None
    turn = [which for step, which in calls if step == moments[0]]
    gaps = [after - before for before, after in pairwise(moments)]
    is_steady = max(gaps) - min(gaps) <= seen.slack * seen.gap + (seen.gap > 1)
    is_steady &= [which for _, which in calls] == turn * len(moments)
    if not is_steady or followed.last_call < seen.end - 2 * seen.gap - 1:
        return None
    curve = copy.copy(seen)
    curve.points, curve.is_projected = [seen.points[0]], True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _run_on(curve, followed.copies[0], [followed.copies[1][n] for n in turn], moments, end)
    # Thinning leaves a scheduler behind, so the rates seen are the beginning of its own.
    ours, theirs = ([rate for _, rate in each.points[:_ONE_BY_ONE]] for each in (curve, seen))
    is_same = functools.partial(math.isclose, rel_tol=1e-6, abs_tol=1e-15)
    return curve if len(ours) >= len(theirs) - 1 and all(map(is_same, ours, theirs)) else None


def _run_on(curve: Curve, optimizer: Any, turn: list[Any], moments: list[int], end: int) -> None:
    assert curve.gap
    has_formula = len(turn) == 1 and type(turn[0]) in _WITH_FORMULA
    can_stride = has_formula or all(type(each) in _STATELESS for each in turn)
    stride = max(int(end / curve.gap / _STRIDES), 1) if can_stride else 1
    done, began = 0, _now()
    while _now() - began < _SECONDS:
        ahead = stride if done >= _ONE_BY_ONE else 1
        done += ahead
        later = moments[-1] + round((done - len(moments)) * curve.gap)
        step = moments[done - 1] if done <= len(moments) else later
        if step >= end:
            curve.end = end
            return
        try:
            for scheduler in turn:
                if ahead > 1 and has_formula:
                    scheduler.step(scheduler.last_epoch + ahead)
                else:
                    scheduler.last_epoch += ahead - 1
                    scheduler.step()
        except Exception as error:
            curve.error, curve.end = brief(error), step
            return
        curve.add(step, _rate(optimizer) or 0.0)
