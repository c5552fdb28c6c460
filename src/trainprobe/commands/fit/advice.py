"""After `oom` or `tight`: try the remedies, combine them if need be, and rank what helped."""

import importlib
import pkgutil
import time
from dataclasses import replace
from typing import Literal

from trainprobe.commands.fit import remedies
from trainprobe.commands.fit.case import Case, Recipe, Tested
from trainprobe.commands.verdict.assess import Assessment, assess
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.cards import find_gpu
from trainprobe.records.results import Fit, Remedy
from trainprobe.records.wording import listed
from trainprobe.runner.runner import Runner

_SECONDS = 120.0  # for each GPU; no further remedy is begun after this


def advise_all(runner: Runner, assessments: list[Assessment], epochs: float | None) -> list[Fit]:
    """Once for each card: with several counts of it, for the last, and only if none fits."""
    fitting = {each.fit.gpu for each in assessments if each.fit.verdict == "fits"}
    last = {each.fit.gpu: each for each in assessments if each.fit.gpu not in fitting}

    def advised(each: Assessment) -> Fit:
        return advise(runner, each, epochs) if each is last.get(each.fit.gpu) else each.fit

    return list(runner.each(advised, assessments))


def advise(runner: Runner, assessment: Assessment, epochs: float | None = None) -> Fit:
    """The assessment's fit with its remedies, if it needs any."""
    fit = assessment.fit
    if fit.verdict not in ("oom", "tight"):
        return fit
    base = assessment if assessment.trial.gpu else _simulated(runner, assessment, epochs)
    if base is None:
        return replace(fit, advice=["Remedies are simulated. To see them, name a card with --gpu."])
    base = replace(base, trial=replace(base.trial, examines_workers=False))
    if not base.trial.options.thorough:
        base = replace(base, trial=replace(base.trial, pace=base.reach or base.trial.pace.quick()))
    case, deadline = Case(runner, base, epochs), time.monotonic() + _SECONDS
    recipes, thorough = dict(_recipes()), base.trial.options.thorough
    slow = {name: each for name, each in recipes.items() if not thorough and each.is_slow(case)}
    quick = {name: each for name, each in recipes.items() if name not in slow}
    helped, late = _each_alone(case, quick, deadline)
    here = {name: t for name, t in helped.items() if _is_same_hardware(t.assessment, base)}
    if not any(_fits(tested) for tested in here.values()):
        helped |= _combined(case, here, deadline) if here else {}
        more, later = _each_alone(case, slow, deadline)
        helped, late = helped | more, late + later
    elif slow:
        case.notes.append(f"Pass --thorough to try {listed(list(slow))} too, which takes longer.")
    ranked = sorted(helped.items(), key=lambda item: _rank(item[1].assessment, base))
    if late:
        case.notes.append(f"Not tried, as it was taking long: {', '.join(late)}.")
    elif not helped:
        case.notes.append("None of the remedies that trainprobe knows helps.")
    return replace(fit, remedies=[_remedy(*each) for each in ranked], advice=case.notes)


def _each_alone(
    case: Case, recipes: dict[str, Recipe], deadline: float
) -> tuple[dict[str, Tested], list[str]]:
    """The remedies that helped, and those for which there was no time."""
    own = {name: replace(case, notes=[]) for name in recipes}

    def attempt(name: str) -> Tested | Literal["late"] | None:
        return "late" if time.monotonic() > deadline else _attempt(recipes[name], own[name])

    found = dict(zip(recipes, case.runner.each(attempt, list(recipes)), strict=True))
    case.notes += [note for each in own.values() for note in each.notes]
    helped = {name: tested for name, tested in found.items() if isinstance(tested, Tested)}
    return helped, [name for name, tested in found.items() if tested == "late"]


def _recipes() -> list[tuple[str, Recipe]]:
    found = {
        each.name.replace("_", "-"): importlib.import_module(
            f"{remedies.__name__}.{each.name}"
        ).RECIPE
        for each in pkgutil.iter_modules(remedies.__path__)
    }
    return sorted(found.items(), key=lambda item: item[1].order)


def _attempt(recipe: Recipe, case: Case) -> Tested | None:
    try:
        return recipe.attempt(case)
    except UsageError:  # the change does not suit this program
        return None


def _combined(case: Case, helped: dict[str, Tested], deadline: float) -> dict[str, Tested]:
    """Add one remedy to another until the run fits. One may only help once another has."""
    first = next(iter(helped))
    names, steps = [first], [helped[first]]
    for name, recipe in _recipes():
        if _fits(steps[-1]) or time.monotonic() > deadline:
            break
        if name == first or not recipe.combines:
            continue
        if tested := _attempt(recipe, Case(case.runner, steps[-1].assessment, case.epochs)):
            names.append(name)
            steps.append(tested)
    if len(steps) == 1:
        return {}
    return {"+".join(names): Tested(" ".join(s.change for s in steps), steps[-1].assessment)}


def _simulated(runner: Runner, measured: Assessment, epochs: float | None) -> Assessment | None:
    """The same failure on the catalogue's twin of a real card, if there is one."""
    try:
        gpu = find_gpu(getattr(measured.record.findings, "device", ""))
    except UsageError:
        return None
    trial = replace(measured.trial, gpu=gpu, device=None, memory_bytes=measured.fit.capacity_bytes)
    twin = assess(runner, trial, epochs)
    return twin if twin.fit.verdict in ("oom", "tight") else None


def _is_same_hardware(after: Assessment, before: Assessment) -> bool:
    old, new = before.trial, after.trial
    return (old.gpu, old.memory_bytes, old.world) == (new.gpu, new.memory_bytes, new.world)


def _fits(tested: Tested) -> bool:
    return tested.assessment.fit.verdict == "fits"


def _rank(after: Assessment, before: Assessment) -> tuple[int, bool, int]:
    elsewhere = not _is_same_hardware(after, before)
    return after.fit.severity, elsewhere, after.fit.peak_device_bytes or 0


def _remedy(name: str, tested: Tested) -> Remedy:
    fit = tested.assessment.fit
    peaks = fit.peak_allocated_bytes, fit.peak_device_bytes
    return Remedy(name, tested.change, fit.gpu, fit.verdict, *peaks, fit.complete)
