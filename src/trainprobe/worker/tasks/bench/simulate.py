"""A contest on the virtual GPU: each mode runs once, and the time model prices its operators."""

from functools import partial

from trainprobe.gpu.timing.predict import predict
from trainprobe.records.activity import Activity
from trainprobe.records.bench_trials import Contest, ModeTimes
from trainprobe.worker.tasks.bench import costs
from trainprobe.worker.tasks.bench.session import Session
from trainprobe.worker.tasks.bench.switches import Lane
from trainprobe.worker.tasks.bench.workload import Workload


def simulate(session: Session, workload: Workload, contest: Contest) -> None:
    """Fill in the contest's timings."""
    for position, timing in enumerate(contest.timings):
        mode = timing.mode
        if timing.status == "ok" and mode.autotune:
            timing.status = "not-predicted"
            timing.note = "Only a real GPU shows what autotuning gains."
        if timing.status == "ok":
            session.channel.progress(f"{contest.case}, batch {contest.batch_size}: {mode.name}")
            session.blame(contest, position)
            work = partial(_predict, session, workload, contest, timing)
            session.attempt(timing, partial(Lane(mode, own_thread=False).run, work))


def _predict(session: Session, workload: Workload, contest: Contest, timing: ModeTimes) -> None:
    assert session.gpu is not None
    device, activity = session.device, Activity()
    workload.arrange(timing.mode)
    session.empty_cache()  # so that the blocks which other modes left cannot fragment it
    state = workload.state_for(timing.mode)
    workload.run(state)
    workload.settle(state)
    device.take_calls()
    timing.peak_bytes = costs.peak_bytes(workload, state, device)
    sequence = device.take_calls()
    session.findings.assumptions += device.describe(activity)
    if timing.mode.compile and activity.uncompiled:
        timing.note = f"It may be wrong in either direction: {activity.uncompiled[0]}."
    prediction = predict(activity.operators, sequence, session.gpu, activity.backend)
    if prediction is None or not prediction.seconds:
        timing.status = "not-predicted"
        timing.note = "The card's speeds are not known." if sequence else "Nothing ran on the GPU."
        return
    batch = prediction.times(1 / workload.batches)
    timing.predicted = batch.low, batch.seconds, batch.high
    contest.flops = contest.flops or batch.flops
