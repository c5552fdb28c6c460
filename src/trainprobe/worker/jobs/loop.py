"""The program behind every Job target."""

from dataclasses import replace

from trainprobe.records.trial import Target
from trainprobe.worker.jobs.flags import library_of, parse_flags
from trainprobe.worker.jobs.loading import load_job
from trainprobe.worker.jobs.training import (
    MOST_SKIPS,
    State,
    build_state,
    infer,
    make_batch,
    train_step,
)
from trainprobe.worker.observe import current


def main(target: Target, device: str) -> None:
    """Run the target's job on `device`, as its flags say."""
    flags = parse_flags(target.args, target.name)
    job = load_job(target, flags)
    if watcher := current.watcher():
        watcher.activity.samples, clock = job.samples, watcher.device.clock
        # A Job's batch function is its loader. A ready-made one's stands for nothing real.
        timed = clock.paused if library_of(target.name) else clock.waiting
        job = replace(job, batch=timed()(job.batch))
    run(build_state(job, flags, device))


def run(state: State) -> None:
    """Take `--steps` real updates, or that many forward passes under `--inference`."""
    flags = state.flags
    name = type(getattr(state.model, "module", state.model)).__name__
    print(f"{name} on {state.device}, batch size {flags.batch_size}, {flags.precision}")
    if flags.inference:
        for _ in range(flags.steps):
            infer(state, make_batch(state))
        return
    skips = 0
    while state.updates < flags.steps:
        before = state.updates
        train_step(state)
        skips = skips + 1 if state.updates == before else 0
        if skips == MOST_SKIPS:
            raise FloatingPointError(
                f"The fp16 gradients were not finite in {skips} steps in a row, so the optimizer "
                "cannot step. Try --precision bf16."
            )
