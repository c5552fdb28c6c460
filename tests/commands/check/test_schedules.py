"""Learning rates that are judged from a thinned run's steps, without a run."""

import math

import pytest

from trainprobe.worker.tasks.check.whole_run.rates import Curve
from trainprobe.worker.tasks.check.whole_run.schedule import judge

STEPS = 50_000
RATES = {
    "fail": lambda step: (1 + math.cos(math.pi * step / 2000)) / 2,
    "pass": lambda step: (1 + math.cos(math.pi * (step % 2000) / 2000)) / 2,  # it restarts
}


@pytest.mark.parametrize("status", RATES)
@pytest.mark.parametrize("exact", [2600, 2900, 4500])
def test_a_cosine_that_turns_shortly_before_thinning(status, exact):
    curve = Curve("Adam", exact_until=exact, planned_peak=1)
    for step in (*range(exact), *range(6000, STEPS, 2000), STEPS - 1):
        curve.add(step, RATES[status](step))
    assert judge(curve, STEPS, is_guessed=False).status == status
