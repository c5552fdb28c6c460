"""Will it get to its end, learn, reload, resume and export?"""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainprobe.commands.check import devices
from trainprobe.commands.check.description import CheckResult
from trainprobe.commands.check.keep import Keep
from trainprobe.commands.check.resume import check_resume
from trainprobe.commands.check.whole_run import check_whole_run
from trainprobe.commands.options.entry import SIZING, Caller, entry
from trainprobe.commands.options.setup import TargetLike, Where, make_target
from trainprobe.commands.verdict.assess import about
from trainprobe.errors import UsageError
from trainprobe.records.check_trials import (
    FIRST_STEPS,
    KEPT,
    LoadSaved,
    Reloaded,
    Trace,
    Train,
    Trained,
)
from trainprobe.records.checks import CHECKS, Check, combined
from trainprobe.records.record import Record
from trainprobe.records.trial import Target, Trial
from trainprobe.records.wording import nearest
from trainprobe.runner.runner import Runner
from trainprobe.worker.jobs.flags import job_flags

Names = str | Sequence[str]

_EXPORTERS = ("auto", "dynamo", "torchscript")
_OLDEST_OPSET = 7


@entry(without=SIZING)
def check(
    caller: Caller,
    where: Where,
    target: TargetLike,
    args: Sequence[object] = (),
    *,
    only: Names = (),
    skip: Names = (),
    steps: int | None = None,
    ignore: Names = (),
    resume_args: Names | None = None,
    exporter: str = "auto",
    opset: int | None = None,
    dynamic: Names = (),
    text: Names = (),
    keep: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> CheckResult:
    """Train the target for some steps with real values, and run the checks on it."""
    program, kept = make_target(target, args, where.set), Keep(keep, force)
    required = _check_names("--only", only)
    chosen = _chosen(required, _check_names("--skip", skip))
    if steps is not None and not (isinstance(steps, int) and steps > 0):
        raise UsageError("--steps must be a whole number above zero.")
    if exporter not in _EXPORTERS:
        raise UsageError(f"--exporter is auto, dynamo or torchscript, not {exporter!r}.")
    if opset is not None and opset < _OLDEST_OPSET:
        raise UsageError(f"--opset must be {_OLDEST_OPSET} or more, as in --opset 18.")
    own_steps = _job_steps(program)
    settings = Train(
        checks=chosen,
        steps=steps or own_steps or _fewest_steps(chosen),
        ignore=tuple(_split(ignore)),
        exporter=exporter,
        opset=opset,
        dynamic=tuple(map(_axis, _split(dynamic))),
        texts=(text,) if isinstance(text, str) else tuple(text),
        keep=keep is not None,
    )
    trial = devices.choose(program, where).doing(settings)
    words = _resume_words(program, resume_args)
    with caller.runner() as runner:
        trial, scratch, record = _train(runner, trial, where.gpu is None and where.device is None)
        result = _answer(runner, trial, scratch, record, required, words)
        # The folder exists only once training got as far as its models.
        return replace(result, kept=kept.copy_from(scratch / KEPT), strict=where.strict)


def _answer(
    runner: Runner,
    trial: Trial[Train],
    scratch: Path,
    record: Record[Trained],
    required: list[str],
    resume_args: list[str] | None,
) -> CheckResult:
    found = record.findings or Trained()
    result, settings = found.result, trial.task
    answers = {check.name: check for check in result.checks}
    records: list[Record[Any]] = [record]
    if found.trace_from is not None:
        _add_origin(runner, trial, found.trace_from, answers["finite"])
    if not found.concluded:
        result.reason = rest = _why_untrained(record)
    elif "update" not in answers:
        rest = "Not checked, because no step was taken with finite values."
        if "finite" not in settings.checks:
            rest += f" {answers['finite'].detail}"
    else:
        rest = _why_unfinished(record)
        if "reload" in settings.checks and (found.saved or found.unsaved):
            answers["reload"] = _reload(runner, trial, scratch, found, answers["finite"])
        if "resume" in settings.checks:
            answers["resume"] = check_resume(runner, trial, resume_args, result, records)
    if record.traceback or not found.concluded:
        result.traceback, result.output = trial.traceback_of(record), record.output
    _note_time_outs(record, answers, settings.checks)
    answers |= check_whole_run(runner, trial, record, found, answers, records)
    left_out = "Left out by --only." if required else "Left out by --skip."
    answers |= {
        name: Check(name, "skip", left_out) for name in CHECKS if name not in settings.checks
    }
    result.checks = [answers.get(name, Check(name, "skip", rest)) for name in CHECKS]
    result.required = required
    result.timed_out = [c.name for c in result.checks if c.name in result.timed_out]
    result.complete = not (result.timed_out or result.incomplete_reasons or result.reason)
    result.basis = "simulated" if trial.gpu else "measured"
    result.device = devices.title(trial, result.device)
    result.assumptions += [*devices.assumptions(trial), *record.assumptions]
    return CheckResult(**vars(result), **about(trial.target, records))


def _note_time_outs(
    record: Record[Trained], answers: dict[str, Check], chosen: tuple[str, ...]
) -> None:
    if (found := record.findings) is None or not found.concluded:
        return
    late = ["finite", "update"] * found.is_cut_short
    if record.ending == "timeout":
        late += [name for name in ("reload", "export") if name not in answers]
        late += ["learning"] * (not found.learning)
    found.result.timed_out += [name for name in late if name in chosen]


def _fewest_steps(chosen: tuple[str, ...]) -> int | None:
    """These checks have a run of their own, and need only to see that training starts."""
    return FIRST_STEPS if set(chosen) <= {"data", "program"} else None


def _train(
    runner: Runner, trial: Trial[Train], movable: bool
) -> tuple[Trial[Train], Path, Record[Trained]]:
    """Move on to another device for as long as the program objects to the one it is on."""
    tried = []
    while True:
        scratch = runner.new_scratch()
        record = runner.run(trial, why="to check its training", scratch=scratch)
        tried.append((trial, scratch, record))
        other = devices.instead(trial, record) if movable else None
        if other is None:
            return tried[-1]
        if any(other == earlier for earlier, _, _ in tried):
            return next((each for each in tried if each[0].gpu), tried[0])
        trial = other


def _add_origin(runner: Runner, trial: Trial[Train], trace_from: int, finite: Check) -> None:
    traced = trial.doing(Trace(trial.task.seed, trace_from))
    origin = runner.run(traced, why="to find where values stop being finite").findings
    if origin is not None and (finite.status == "fail" or not origin.is_overflow):
        if finite.status == "pass":
            finite.detail = "The GradScaler skipped the last steps, and not for their scale."
        finite.status, finite.detail = "fail", f"{finite.detail} {origin.sentence}"
    elif finite.status == "skip":
        finite.detail += " That is normal at first: give the program more steps."


def _reload(
    runner: Runner, trial: Trial[Train], scratch: Path, found: Trained, finite: Check
) -> Check:
    if not found.saved:
        return combined("reload", found.unsaved)
    load = LoadSaved(trial.task.seed, tuple(found.saved), str(scratch), longest=found.longest)
    # Other seeds show what the checkpoint lacks, unless they give the model another shape.
    for task in (replace(load, seed=load.seed + 1, shift_seeds=True), load):
        record = runner.run(trial.doing(task), why="to load the trained models")
        reloaded = record.findings or Reloaded()
        if all(saved.stem in reloaded.differences for saved in found.saved):
            break
    if record.ending == "timeout" and len(reloaded.checks) < len(found.saved):
        found.result.timed_out.append("reload")
    parts = list(found.unsaved)
    for saved in found.saved:
        lost = f"A second run did not get to {saved.label}. {record.detail}".strip()
        parts.append(reloaded.checks.get(saved.stem, Check("reload", "skip", lost)))
        largest = reloaded.differences.get(saved.stem)
        found.result.reloads.append(replace(saved.reload, max_difference=largest))
    found.result.probes += reloaded.probes
    if reloaded.diverged and finite.status == "pass":
        finite.status, finite.detail = "fail", reloaded.diverged
    if record.ending != "stopped" and len(reloaded.checks) == len(found.saved):
        found.result.warnings.append(f"Probing other lengths did not finish. {record.detail}")
    return combined("reload", parts)


def _why_untrained(record: Record[Trained]) -> str:
    if record.ending in ("finished", "stopped"):
        return (
            "The program ended without a training step. Give it the arguments that make it train."
        )
    return record.detail


def _why_unfinished(record: Record[Trained]) -> str:
    if record.ending in ("finished", "stopped"):
        return "No nn.Module that learns was seen being called, so there is no model to check."
    return f"It did not finish. {record.detail}"


def _split(names: Names) -> list[str]:
    words = [names] if isinstance(names, str) else names
    return [part.strip() for word in words for part in str(word).split(",") if part.strip()]


def _chosen(only: list[str], skip: list[str]) -> tuple[str, ...]:
    if both := [name for name in only if name in skip]:
        raise UsageError(f"{both[0]} is in both --only and --skip. Leave it out of one.")
    return tuple(name for name in CHECKS if name in (only or CHECKS) and name not in skip)


def _check_names(option: str, names: Names) -> list[str]:
    found = [name.lower() for name in _split(names)]
    for name in found:
        if name not in CHECKS:
            hint = nearest(name, CHECKS) or f" Choose from {', '.join(CHECKS)}."
            raise UsageError(f"{option}: there is no check named {name!r}.{hint}")
    return found


def _axis(word: str) -> tuple[str, int]:
    if match := re.fullmatch(r"(?:(.+)[:=])?(-?\d+)", word):
        return match[1] or "", int(match[2])
    raise UsageError(
        f"--dynamic {word}: write INPUT:AXIS, as in pixel_values:2, or the axis alone."
    )


def _job_steps(target: Target) -> int | None:
    """The built-in loop's own --steps, where it was given."""
    flags = job_flags(target)
    if flags and flags.inference:
        raise UsageError("check is about training. Leave out --inference.")
    return flags.steps if flags and target.has_flag("--steps") else None


def _resume_words(target: Target, words: Names | None) -> list[str] | None:
    if words is None:
        return None
    if target.kind == "job":
        raise UsageError("--resume-args is for scripts. A Job resumes through its save and load.")
    try:
        return shlex.split(words, posix=os.name != "nt") if isinstance(words, str) else [*words]
    except ValueError as error:
        raise UsageError(f"--resume-args cannot be split into words ({error}).") from None
