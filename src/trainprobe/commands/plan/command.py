"""What fits in a time budget?"""

from collections.abc import Sequence

from trainprobe.commands.options.entry import Caller, entry
from trainprobe.commands.options.setup import TargetLike, Where, make_target
from trainprobe.commands.plan import options
from trainprobe.commands.plan.candidates import find_candidates
from trainprobe.commands.plan.description import PlanResult, preview
from trainprobe.commands.plan.load import allowing_for_load
from trainprobe.commands.plan.marked import LengthSearch
from trainprobe.commands.plan.options import PlanOptions, Prices, Stages
from trainprobe.commands.plan.ranking import rank
from trainprobe.commands.plan.recommend import Planner
from trainprobe.commands.plan.stages import time_stage
from trainprobe.commands.speed.seconds import Seconds
from trainprobe.commands.verdict.assess import about
from trainprobe.records.changes import length_marks
from trainprobe.records.plan import Plan
from trainprobe.records.trial import TimingOptions, Trial
from trainprobe.runner.runner import Runner
from trainprobe.units import Counts
from trainprobe.worker.queueing import slowdown

TIMING = TimingOptions(loader_seconds=2.0, step_seconds=3.0)


@entry()
def plan(
    caller: Caller,
    where: Where,
    target: TargetLike,
    args: Sequence[object] = (),
    *,
    budget: str | float,
    reserve: str | float = 0,
    epochs: int | None = None,
    samples: Counts = None,
    batch_sizes: Counts = None,
    stages: Stages = (),
    price: Prices = None,
    cpus: int | None = None,
    loader_rate: float | None = None,
) -> PlanResult:
    """Say how many epochs fit in `budget`, or, given `epochs`, how many samples.

    With `{epochs}` or `{steps}` in the target, find the largest number there that fits.
    Durations are seconds, or text such as "25m". `stages` maps "file.py:function" to a duration
    with its unit or to a number of samples, and `price` maps GPUs to the cost of an hour.
    """
    trials = where.trials(make_target(target, args, where.set))
    asked = PlanOptions(
        budget=options.read_budget(budget),
        reserve=options.read_duration("--reserve", reserve),
        epochs=options.read_epochs(epochs),
        samples=options.read_counts("--samples", samples, "2000 or --samples 500,1000,2000"),
        batch_sizes=options.read_counts("--batch-sizes", batch_sizes, "2,4,8"),
        stages=options.read_stages(stages),
        prices=options.read_prices(price, [trial.place for trial in trials]),
        cpus=cpus,
        loader_rate=loader_rate,
    )
    options.check_together(trials[0].target, asked)
    before = slowdown()
    with caller.runner() as runner:
        result = _plan_all(runner, trials, asked, caller)
    crowding = (before + slowdown()) / 2
    result.results = [allowing_for_load(each, crowding) for each in result.results]
    return result


def _plan_all(
    runner: Runner, trials: list[Trial], asked: PlanOptions, caller: Caller
) -> PlanResult:
    timed = [time_stage(runner, wish, trials[0], TIMING.step_seconds) for wish in asked.stages]
    stages = [stage for stage, _ in timed]
    ranges = ((*stage.total_range_seconds, stage.total_seconds) for stage in stages)
    staging = sum((Seconds(low, likely, high) for low, high, likely in ranges), Seconds())
    planners: list[Planner | LengthSearch] = []
    plans: list[Plan] = []
    for trial in trials:
        if marks := length_marks(trial.target):
            describer = Planner([], asked, stages, staging)
            planners.append(LengthSearch(runner, trial, marks[0], describer, TIMING))
        else:
            candidates = find_candidates(runner, trial, asked, TIMING)
            planners.append(Planner(candidates, asked, stages, staging))
        plans.append(planners[-1].plan())
        if len(plans) < len(trials):
            caller.preview(preview(plans[-1]))
    records = [each.assessment.record for planner in planners for each in planner.candidates]
    return PlanResult(
        budget_seconds=asked.budget,
        reserve_seconds=asked.reserve,
        strict=trials[0].options.strict,
        results=plans,
        stages=stages,
        ranking=rank(planners, plans, asked),
        **about(trials[0].target, [*records, *(record for _, record in timed)]),
    )
