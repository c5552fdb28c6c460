"""The task behind `bench`: a contest of modes for each case and batch size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from trainprobe.errors import UsageError
from trainprobe.records.bench_trials import Bench, BenchFindings, Contest, ModeTimes
from trainprobe.records.modes import STRICT
from trainprobe.records.record import Record
from trainprobe.records.trial import Target, Trial
from trainprobe.worker.channel import Channel
from trainprobe.worker.jobs.flags import library_of, parse_flags
from trainprobe.worker.jobs.loading import load_job
from trainprobe.worker.launch.frames import format_traceback
from trainprobe.worker.tasks.bench import machine, subjects
from trainprobe.worker.tasks.bench.capture import capture
from trainprobe.worker.tasks.bench.cases import BUILT_IN
from trainprobe.worker.tasks.bench.live import unpack
from trainprobe.worker.tasks.bench.measure import measure
from trainprobe.worker.tasks.bench.session import Session, summary
from trainprobe.worker.tasks.bench.simulate import simulate
from trainprobe.worker.tasks.bench.subjects import Subject
from trainprobe.worker.tasks.bench.workload import Workload


def bench(trial: Trial[Bench], channel: Channel) -> Record[BenchFindings]:
    session = Session(trial, channel)
    record = session.record
    try:
        for subject in _subjects(session, trial.target):
            _run(session, subject)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # while loading, or one that spoiled the device
        record.ending, record.detail = "raised", f"The target raised {summary(error)}"
        record.traceback = format_traceback(error)
    return record


def _subjects(session: Session, target: Target) -> Iterator[Subject]:
    order, kind = session.order, session.kind
    if order.cases:
        yield from (subjects.from_case(name, kind, order.train) for name in order.cases)
    elif order.live:
        live = unpack(target.payload or b"", kind)
        yield subjects.from_live(target.name, live, kind, order.train)
    elif target.kind == "job":
        yield _job(session, target)
    elif subject := _program(session, target):
        yield subject


def _job(session: Session, target: Target) -> Subject:
    order = session.order
    flags = parse_flags(target.args, target.name)
    flags = replace(flags, inference=flags.inference or order.train is False)
    precisions = {mode.precision for mode in order.modes or ()}
    if session.gpu and precisions in ({"fp16-true"}, {"bf16-true"}):  # fp32 weights may not fit
        flags = replace(flags, precision=precisions.pop())
    subject = subjects.from_job(target.name, load_job(target, flags), flags, session.kind, None)
    if library_of(target.name) and not flags.pretrained and not session.gpu:
        subject.assumptions.append(
            "The weights are random, and trained ones can err or overflow more. Add --pretrained."
        )
    return subject


def _program(session: Session, target: Target) -> Subject | None:
    record = session.record
    found, outcome = capture(target, session.kind, session.channel)
    record.assumptions = outcome.assumptions
    if found is not None:
        return subjects.from_program(target.name, found, session.kind, session.order.train)
    record.ending, record.traceback = "unsupported", outcome.traceback
    record.detail = session.device.objection(outcome.error) or outcome.detail
    if outcome.error is not None and session.device.is_oom(outcome.error):
        record.detail = (
            "The program ran out of memory before its first step ended. Give it a small batch, "
            "and put the real one in --batch-sizes."
        )
    elif outcome.ending == "finished":
        record.detail = "The program never called a module that has weights. Time it as a Job."
    return None


def _run(session: Session, subject: Subject) -> None:
    order, findings = session.order, session.findings
    sizes = [size for size in _sizes(session, subject) if (subject.name, size) not in order.done]
    findings.assumptions += subject.assumptions
    findings.warnings += subject.warnings
    built = ModeTimes(STRICT)
    build = partial(Workload, subject, has_values=session.gpu is None)
    workload = session.attempt(built, build) if sizes else None
    if workload is not None and workload.dtypes - {torch.float32}:
        findings.assumptions.append("Weights are converted to fp32, except in the -true modes.")
    for size in sizes:
        contest, ready = Contest(subject.name, size, subject.step, []), replace(built)
        if workload is not None:
            session.attempt(ready, partial(workload.resize, size))
        _hold(session, workload, contest, ready)
        findings.contests.append(contest)
        session.blame(contest, None)
        session.release()


def _hold(session: Session, workload: Workload | None, contest: Contest, ready: ModeTimes) -> None:
    """`ready` says whether the model and its inputs could be built."""
    traits = (workload.convolves(), workload.narrow) if workload else (False, None)
    modes = session.order.modes or machine.default_modes(session.kind, *traits)
    contest.timings = [session.entry(contest, place, mode) for place, mode in enumerate(modes)]
    runnable = [timing for timing in contest.timings if timing.status == "ok"]
    if workload is not None and ready.status == "ok":
        if runnable:
            (simulate if session.gpu else measure)(session, workload, contest)
        return
    for timing in runnable:
        timing.status, timing.note = ready.status, ready.note
        if ready.status == "oom" and timing.mode.precision.endswith("-true"):
            timing.status = "failed"
            timing.note = "The fp32 model that it starts from is too large."


def _sizes(session: Session, subject: Subject) -> tuple[int, ...]:
    asked = session.order.batch_sizes
    if session.order.cases:
        return asked or BUILT_IN[subject.name].batch_sizes[: 1 if session.kind == "cpu" else None]
    if subject.batch_size is None and asked not in (None, (1,)):
        raise UsageError("The inputs have no batch axis to resize. Leave out the batch sizes.")
    return asked or (subject.batch_size or 1,)
