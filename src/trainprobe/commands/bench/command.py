"""Which precision and backend settings are fastest, and what do they cost in accuracy?"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from trainprobe.commands.bench import regressions
from trainprobe.commands.bench.baseline import read_baseline
from trainprobe.commands.bench.description import BenchResult, bench_csv
from trainprobe.commands.bench.rows import recommend, rows_of, warnings_about
from trainprobe.commands.options.entry import SIZING, Caller, entry
from trainprobe.commands.options.setup import TargetLike, Where, make_target
from trainprobe.commands.verdict.assess import about
from trainprobe.errors import UsageError
from trainprobe.gpu.catalogue.local import local_accelerator
from trainprobe.job import Job
from trainprobe.records.bench_trials import CASES, Bench, BenchFindings, Status
from trainprobe.records.changes import has_placeholder
from trainprobe.records.modes import parse_modes
from trainprobe.records.record import Record
from trainprobe.records.trial import Target, Trial
from trainprobe.records.wording import nearest
from trainprobe.runner.runner import Runner
from trainprobe.units import parse_counts, parse_duration, parse_fraction
from trainprobe.worker.jobs.flags import parse_flags

TOLERANCE = 0.01

_MODE_FLAGS = ("--precision", "--channels-last", "--cudnn-benchmark")


@entry(without=(*SIZING, "thorough", "strict"))
def bench(
    caller: Caller,
    where: Where,
    target: TargetLike | Callable[..., Any] | None = None,
    inputs: Any = (),
    *,
    modes: str | Sequence[str] | None = None,
    batch_sizes: str | int | Sequence[int] | None = None,
    train: bool | None = None,
    tolerance: str | float = TOLERANCE,
    duration: str | float = 1.0,
    compare: str | os.PathLike[str] | None = None,
    fail_slower: str | float | None = None,
) -> BenchResult:
    """Time the target in several modes, and recommend the fastest within `tolerance`.

    For a module or a callable, `inputs` is a tensor, a tuple of arguments or a dict of keyword
    arguments; a worker process times a copy. For any other target it is the command line's
    arguments. Without a target, the built-in cases are timed.
    """
    order = make_order(modes, batch_sizes, train, duration)
    trials = make_trials(target, inputs, order, where)
    if fail_slower is not None and compare is None:
        raise UsageError("--fail-slower needs a result to compare with. Add --compare FILE.")
    allowed = _share(tolerance, bare=True)
    baseline = None if compare is None else read_baseline(compare)
    slower = None if fail_slower is None else _share(fail_slower, bare=False)
    with caller.runner() as runner:
        result = replace(answer(runner, trials, allowed), fail_slower=slower)
    if baseline is not None:
        regressions.compare(result, baseline)
    result.warnings = list(dict.fromkeys(result.warnings))
    if caller.wants("--csv"):
        caller.write("--csv", bench_csv(result))
    return result


def make_order(
    modes: str | Sequence[str] | None = None,
    batch_sizes: str | int | Sequence[int] | None = None,
    train: bool | None = None,
    duration: str | float = 1.0,
) -> Bench:
    seconds = parse_duration(duration)
    if not 0 < seconds < math.inf:
        raise UsageError("--duration must be more than zero, as in --duration 2s.")
    sizes = None if batch_sizes is None else parse_counts("--batch-sizes", batch_sizes, "1,32")
    return Bench(
        modes=None if modes is None else parse_modes(modes),
        batch_sizes=sizes,
        train=train,
        seconds=seconds,
    )


def make_trials(subject: Any, inputs: Any, order: Bench, where: Where) -> list[Trial[Bench]]:
    """One for each simulated card, or one for the real device."""
    cases = () if callable(subject) else _cases(subject)
    if (cases or callable(subject)) and where.set:
        raise UsageError("--set changes a constant in a file, and this target is not one.")
    if cases:
        target, order = Target("job", "built-in", payload=b""), replace(order, cases=cases)
    elif callable(subject):
        name = getattr(subject, "__name__", type(subject).__name__)
        target = Target("job", name, payload=_packed(subject, inputs))
        order = replace(order, live=True)
    else:
        if not isinstance(inputs, str | list | tuple) or any(hasattr(x, "shape") for x in inputs):
            raise UsageError("Tensors go with a module or a callable, as in bench(model, x).")
        target = make_target(subject, inputs, where.set)
        _check_job_flags(target, order)
    if where.gpu is None and where.device is None:
        where = replace(where, device=local_accelerator() or "cpu")
    return [trial.doing(order) for trial in where.trials(target)]


def answer(runner: Runner, trials: list[Trial[Bench]], tolerance: float = TOLERANCE) -> BenchResult:
    runs = [(trial, _run(runner, trial)) for trial in trials]
    first = trials[0]
    shared = about(first.target, [record for _, record in runs])
    shared["target"] = " ".join(first.task.cases) or shared["target"]
    result = BenchResult(rows=[], tolerance=tolerance, **shared)
    if first.gpu is not None:
        result.environment["device"] = ", ".join(t.gpu.title for t in trials if t.gpu)
    for trial, record in runs:
        _add(result, trial, record)
    result.assumptions = list(dict.fromkeys(result.assumptions))
    return result


def _run(runner: Runner, trial: Trial[Bench]) -> Record[BenchFindings]:
    """If a mode takes the worker down with it, a new worker goes on without that mode."""
    order = trial.task
    finished = BenchFindings()
    while True:
        record = runner.run(trial.doing(order), why="to time the modes")
        found = record.findings = record.findings or BenchFindings()
        found.contests[:0], found.warnings[:0] = finished.contests, finished.warnings
        found.assumptions[:0] = finished.assumptions
        culprit = found.running
        if culprit is None or culprit in order.fatal or record.ending in ("finished", "timeout"):
            return record
        status: Status = "oom" if record.ending == "host-memory" else "failed"
        finished = found
        order = replace(
            order,
            done=frozenset((each.case, each.batch_size) for each in found.contests),
            fatal={**order.fatal, culprit: (status, record.detail)},
        )


def _add(result: BenchResult, trial: Trial[Bench], record: Record[BenchFindings]) -> None:
    found = record.findings or BenchFindings()
    for contest in found.contests:
        result.rows += rows_of(contest, trial.place, simulated=trial.gpu is not None)
        result.recommendations.append(recommend(contest, trial.place, found.kind, result.tolerance))
        result.warnings += warnings_about(contest)
    result.warnings += found.warnings
    result.assumptions += [*record.assumptions, *found.assumptions]
    result.traceback = result.traceback or trial.traceback_of(record)
    if record.ending != "finished" and not result.reason:
        result.reason, result.output = record.detail, record.output


def _cases(subject: Any) -> tuple[str, ...]:
    """The built-in cases that are named, or all of them when nothing is."""
    if isinstance(subject, Job | os.PathLike):
        return ()
    if subject is None or (isinstance(subject, Sequence) and not subject):
        return CASES
    if not isinstance(subject, Sequence):
        raise UsageError(
            f"bench takes a target, a module or a callable, not {type(subject).__name__}."
        )
    line = subject if isinstance(subject, str) else " ".join(map(str, subject))
    words = line.replace(",", " ").split()
    if not words or os.path.isfile(words[0]) or not words[0].isalnum():
        return ()
    if not nearest(words[0], CASES):
        return ()
    for word in words:
        if word not in CASES:
            hint = " Options go before the cases." if word[0] == "-" else nearest(word, CASES)
            raise UsageError(f"{word} is not one of the cases {', '.join(CASES)}.{hint}")
    return tuple(dict.fromkeys(words))


def _check_job_flags(target: Target, order: Bench) -> None:
    if has_placeholder(target):
        raise UsageError("bench resizes the batch itself. Give a number, and use --batch-sizes.")
    if target.kind != "job":
        return
    for word in target.args:
        if (flag := word.partition("=")[0]) in _MODE_FLAGS:
            raise UsageError(
                f"bench chooses {flag} itself. Put --modes before the target instead, "
                "as in --modes fp32,bf16+channels-last."
            )
    if order.train and parse_flags(target.args, target.name).inference:
        raise UsageError("--train and --inference contradict each other. Drop one of them.")


def _share(value: str | float, bare: bool) -> float:
    """Like parse_fraction, but a percentage, or with `bare` any number, may exceed the whole."""
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    return share if 1 < share < math.inf and (bare or "%" in text) else parse_fraction(value)


def _packed(function: Callable[..., Any], inputs: Any) -> bytes:
    """It imports torch, which such a caller has already."""
    from trainprobe.worker.tasks.bench.live import pack

    return pack(function, inputs)
