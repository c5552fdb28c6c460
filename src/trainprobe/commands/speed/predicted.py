"""The predicted step time in a simulated answer."""

from dataclasses import replace

from trainprobe.commands.speed.pipeline import sample_rate
from trainprobe.gpu.timing.predict import Lanes
from trainprobe.gpu.timing.rates import has_rates
from trainprobe.gpu.timing.step import step_time
from trainprobe.gpu.timing.work import is_unmodelled
from trainprobe.records.activity import Activity
from trainprobe.records.gpu import Gpu
from trainprobe.records.notices import Notice
from trainprobe.records.results import Fit, Generation, TimeShare

_LISTED_KINDS = 5


def with_predicted_step(fit: Fit, activity: Activity, gpu: Gpu) -> Fit:
    if not has_rates(gpu):
        text = f"There is no step time, because {gpu.name} has no fp32_tflops or memory_bandwidth."
        fit = fit.assuming(Notice("time", text))
    elif activity.decodings:
        fit = replace(fit, generation=_generation(activity, gpu))
    if (found := step_time(activity, gpu)) is None:
        return fit
    step = found.prediction
    if "other" in step.kinds:
        names = {activity.operators[index].name for index in set(activity.sequence)}
        listed = ", ".join(sorted(filter(is_unmodelled, names))) or "some operators"
        text = f"The step time counts only the bytes of {listed}, so it may be low."
        fit = fit.assuming(Notice("time", text))
    return replace(
        fit,
        step_seconds=step.seconds,
        step_range_seconds=(step.low, step.high),
        step_bound=step.bound,
        samples_per_second=sample_rate(activity, found.batches, step.seconds),
        slowest_operators=[TimeShare(*item) for item in step.kinds.items()][:_LISTED_KINDS],
    )


def _generation(activity: Activity, gpu: Gpu) -> Generation:
    run = max(activity.decodings, key=lambda each: each.sequences * each.tokens)
    lanes = Lanes(activity.operators, gpu, activity.backend)
    prefill = lanes.run(run.prefill).seconds
    rate = run.sequences * (run.tokens - 2) / lanes.run(run.calls).seconds
    return Generation(run.sequences, run.tokens, prefill, rate)
