"""Each plan fills the budget, so GPUs are compared on the smallest of them."""

from collections.abc import Sequence

from trainprobe.commands.plan.marked import LengthSearch
from trainprobe.commands.plan.options import PlanOptions
from trainprobe.commands.plan.recommend import Planner
from trainprobe.records.plan import Plan, Rank


def rank(
    planners: Sequence[Planner | LengthSearch], plans: list[Plan], asked: PlanOptions
) -> list[Rank]:
    planned = [plan for plan in plans if plan.fits_budget] or plans
    sized = [plan for plan in planned if plan.samples]
    if len(plans) < 2 or not sized:
        return []
    least = min(sized, key=lambda p: p.marked_value or (p.samples or 0) * (p.epochs or 1))
    work, ranks = (least.samples or 0, least.epochs or 1), []
    for planner, plan in zip(planners, plans, strict=True):
        if found := planner.quickest(least):
            candidate, seconds = found
            cost = asked.cost(plan, seconds)
            ranks.append(Rank(plan.gpu, *work, candidate.batch_size, seconds, cost))
            ranks[-1].world_size, ranks[-1].marked_value = plan.world_size, least.marked_value
    ranks.sort(key=lambda each: each.total_seconds)
    for place, each in enumerate(ranks, start=1):
        each.time_rank = place
    priced = sorted((each for each in ranks if each.cost is not None), key=lambda r: r.cost or 0)
    for place, each in enumerate(priced, start=1):
        each.cost_rank = place
    return ranks
