"""Finds the steady step in a recorded run, and predicts it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from trainprobe.gpu.timing.predict import Lanes, Prediction
from trainprobe.gpu.timing.rates import has_rates
from trainprobe.records.activity import SKIPPED, Activity
from trainprobe.records.gpu import Gpu


class Window(NamedTuple):
    """Spans that make up whole steps."""

    spans: list[int]  # indexes into Activity.spans
    batches: int  # in each step
    steps: int = 1


class StepTime(NamedTuple):
    prediction: Prediction
    batches: int  # that one step takes; more than one under accumulation


def step_time(activity: Activity, gpu: Gpu) -> StepTime | None:
    """The median step, or None if the card has no rates or the run no whole step."""
    if not has_rates(gpu):
        return None
    lanes = Lanes(activity.operators, gpu, activity.backend)
    known: dict[tuple[int, ...], Prediction] = {}
    steps = []
    for window in step_windows(activity):
        calls = tuple(call for index in window.spans for call in activity.spans[index].calls)
        if calls:
            known[calls] = known.get(calls) or lanes.repeat(calls)
            steps.append(StepTime(known[calls].times(1 / window.steps), window.batches))
    steps.sort(key=lambda step: step.prediction.seconds)
    return steps[len(steps) // 2] if steps else None


def step_windows(activity: Activity) -> list[Window]:
    """From one update to the next by the same optimizer, without evaluation or saving."""
    first = activity.after_failures()
    spans = activity.spans
    if not activity.backwards:
        return _inference(activity, first)
    # Each begins just after an update, so the first step, which sets things up, is left out.
    early = (i for i in range(first + 1, len(spans)) if spans[i].is_early and spans[i - 1].is_early)
    starts = [i for i in early if spans[i].update > spans[i - 1].update]
    period = _period(activity, starts)
    if len(starts) <= period and starts:
        starts.insert(0, next((i for i in range(first, starts[0]) if _trains(activity, i)), first))
        period = min(period, len(starts) - 1)
    windows = []
    for offset in range(0, len(starts) - period, period):
        bounds = starts[offset : offset + period + 1]
        passes = [sum(s.phase == "backward" for s in spans[a:b]) for a, b in pairwise(bounds)]
        inside = range(bounds[0], bounds[-1])
        kept = [i for i in inside if spans[i].phase not in ("evaluation", "saving")]
        windows.append(Window(kept, max(min(passes), 1)))
    return windows


def _trains(activity: Activity, index: int) -> bool:
    return activity.spans[index].phase in ("forward", "backward")


def _inference(activity: Activity, first: int) -> list[Window]:
    """Spans do not end between forward passes, so a step is the mean of them all."""
    later = range(first, len(activity.spans))
    kept = [i for i in later if activity.spans[i].phase in ("forward", "evaluation")]
    done = sum(activity.spans[i].forwards for i in kept)
    return [Window(kept, 1, done)] if done else []


def _period(activity: Activity, starts: list[int]) -> int:
    """Updates in one iteration. Optimizers are told apart by their line and what they write."""
    if activity.optimizers < 2:
        return 1
    marks = []
    for start in starts:
        calls = (
            activity.operators[call]
            for call in _expanded(activity, activity.spans[start - 1].calls)
        )
        shapes = frozenset(t.shape for call in calls for t in call.written if t.shape)
        marks.append((activity.spans[start - 1].site, shapes))
    lengths = range(1, len(marks) // 2 + 1)
    return next((n for n in lengths if marks[n:] == marks[:-n]), 1)


def _expanded(activity: Activity, calls: Sequence[int]) -> set[int]:
    skipped = (activity.operators[call] for call in set(calls))
    return set(calls).union(*(each.arguments["calls"] for each in skipped if each.name == SKIPPED))
