"""Resumed runs against straight ones, from hand-built timelines."""

import math

from trainprobe.commands.check.resume_comparison import Interruption, distance
from trainprobe.records.check_trials import Mark, StateHistory


def tensor(*values):
    return Mark(hash(values) or 1, f"float32 [{len(values)}]", values)


def run(losses, first):
    weight = {("weights", "w"): tensor(1.0, 2.0)}
    steps = enumerate(losses, first)
    return StateHistory({step: weight | {("loss", "0"): tensor(loss)} for step, loss in steps})


def verdict(straight, repeat, resumed):
    runs = run(straight, 5), run(repeat[:1], 5), run(resumed, 0)
    return Interruption(5, *runs, False, False, run(repeat, 5)).judge()[0].status


def test_without_noise_the_smallest_difference_fails():
    assert verdict([1.0, 2.0], [1.0, 2.0], [1.0, 2.0]) == "pass"
    assert verdict([1.0, 2.0], [1.0, 2.0], [1.0, 2.000001]) == "fail"


def test_noise_excuses_only_its_own_size():
    assert verdict([1.0, 2.0], [1.0, 2.0001], [1.0, 2.0003]) == "pass"
    assert verdict([1.0, 2.0], [1.0, 2.0001], [1.0, 2.1]) == "fail"


def test_noisy_runs_may_agree_at_one_step_by_chance():
    assert verdict([1.0, 2.0, 3.0], [1.0, 2.0, 3.001], [1.0, 2.001, 3.002]) == "pass"


def test_runs_that_do_not_repeat_prove_nothing():
    assert verdict([1.0, 2.0], [1.5, 2.5], [1.2, 2.2]) == "skip"


def test_distance():
    assert distance([(tensor(3.0, 4.0), tensor(3.0, 4.5))]) == 0.1
    assert distance([(tensor(1.0), tensor(math.nan))]) == math.inf
    assert distance([(tensor(1.0), tensor(1.0)._replace(digest=7))]) > 0
