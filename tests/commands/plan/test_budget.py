"""The arithmetic, and the options."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprobe import UsageError, plan
from trainprobe.commands.plan.budget import Schedule, Work, least_work, most_work, round_up
from trainprobe.commands.speed.seconds import Parts, Seconds
from trainprobe.units import format_duration, parse_duration

times = st.floats(1e-4, 100).map(lambda seconds: Seconds(seconds / 2, seconds, seconds * 1.3))
parts = times.map(lambda seconds: Parts(training=seconds))
schedules = st.builds(Schedule, parts, parts, parts, st.integers(1, 512))
counts = st.integers(1, 10_000)
quick = settings(derandomize=True, deadline=None, database=None)


@quick
@given(schedules, st.floats(1, 1e6), counts, st.booleans())
def test_the_most_fits_and_one_more_does_not(schedule, budget, count, by_epochs):
    samples, epochs = (None, count) if by_epochs else (count, None)
    work = most_work(schedule, budget, samples, epochs)
    if work is None:
        more = least_work(schedule, samples, epochs)
    else:
        assert schedule.time(work).total.high <= budget
        more = Work(work.samples + by_epochs, work.epochs + (not by_epochs))
    assert schedule.time(more).total.high > budget


@quick
@given(st.floats(0.01, 1e7))
def test_a_named_budget_can_be_typed_back(seconds):
    assert parse_duration(format_duration(round_up(seconds))) >= seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "more than zero, as in --budget 25m"),
        ({"budget": "0m"}, "more than zero, as in --budget 25m"),
        ({"budget": "soon"}, "--budget: .* like 90s, 25m"),
        ({"budget": float("nan")}, "--budget: .* like 90s, 25m"),
        ({"budget": "-5m"}, "cannot be negative"),
        ({"budget": None}, "as in --budget 25m"),
        ({"reserve": "1h"}, "--reserve takes the whole budget"),
        ({"epochs": 0}, "Pass --epochs 5"),
        ({"epochs": 1.5}, "Pass --epochs 5"),
        ({"samples": "100,lots"}, "Pass --samples 2000"),
        ({"samples": "50,000"}, "separate a list"),
        ({"batch_sizes": [2, 4]}, "--batch-size {batch}"),
        ({"cpus": 0}, "as in --cpus 2"),
        ({"stages": "train.py:make"}, "make_sample=10m"),
        ({"stages": {"train.py:make": 0}}, "asks for nothing"),
        ({"stages": "gone.py:make=1m"}, "no file gone.py"),
        ({"price": "t4=free"}, "--price t4=0.35"),
        ({"price": {"h100": 2}}, "Add it to --gpu"),
        ({"target": "timm:resnet50"}, "Pass --samples N"),
    ],
)
def test_mistakes_are_refused_before_any_run(script, options, message):
    with pytest.raises(UsageError, match=message):
        plan(**{"target": script(""), "gpu": "t4", "budget": "25m", **options})
