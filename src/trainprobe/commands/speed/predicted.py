"""The predicted step time in a simulated answer."""

from trainprobe.gpu.timing.rates import has_rates
from trainprobe.gpu.timing.step import step_time
from trainprobe.gpu.timing.work import is_unmodelled
from trainprobe.records.activity import Activity
from trainprobe.records.gpu import Gpu
from trainprobe.records.results import Fit, TimeShare

_LISTED_KINDS = 5


def add_predicted_step(fit: Fit, activity: Activity, gpu: Gpu) -> None:
    if not has_rates(gpu):
        fit.assumptions.append(
            f"There is no step time, because {gpu.name} has no fp32_tflops or memory_bandwidth."
        )
    if (found := step_time(activity, gpu)) is None:
        return
    step = found.prediction
    fit.step_seconds, fit.step_range_seconds = step.seconds, (step.low, step.high)
    fit.step_bound = step.bound
    if activity.batch_size:
        samples = activity.batch_size * activity.replicas * found.batches
        fit.samples_per_second = samples / step.seconds
    fit.slowest_operators = [TimeShare(*item) for item in step.kinds.items()][:_LISTED_KINDS]
    if "other" in step.kinds:
        names = {activity.operators[index].name for index in set(activity.sequence)}
        listed = ", ".join(sorted(filter(is_unmodelled, names))) or "some operators"
        fit.assumptions.append(
            f"The step time counts only the bytes of {listed}, so it may be low."
        )
