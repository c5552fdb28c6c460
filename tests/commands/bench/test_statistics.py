"""The timer and the tie rule, on simulated machines."""

import math
import random

import pytest

from trainprobe.ties import FEWEST_ROUNDS, quartiles, versus
from trainprobe.worker.tasks.bench.timer import Stopwatch, interleave

NOISES = {
    "quiet": lambda chance, now: chance.gauss(1, 0.003),
    "heavy tails": lambda chance, now: chance.lognormvariate(0, 0.6),
    "spikes": lambda chance, now: 30 if chance.random() < 0.05 else chance.gauss(1, 0.02),
    "heating up": lambda chance, now: 1 + 3 * now,
    "a neighbour comes and goes": lambda chance, now: 1 + (math.sin(now * 37) > 0),
}


class Machine:
    def __init__(self, noise, seed):
        self.now = 0.0
        self.chance = random.Random(seed)
        self._noise = NOISES[noise]

    def clock(self):
        return self.now

    def work(self, seconds, first=0.0):
        extra = [first]

        def call():
            self.now += seconds * self._noise(self.chance, self.now) + (extra or [0]).pop()

        return call

    def race(self, *seconds, duration=1.0, **limits):
        watches = [Stopwatch(self.work(each), self.clock, 1.0) for each in seconds]
        for watch in watches:
            watch.warm_up()
        turns = [watch.block for watch in watches]
        return interleave(turns, duration, clock=self.clock, chance=self.chance, **limits)


@pytest.mark.parametrize("noise", NOISES)
def test_a_mode_ties_with_itself_on_any_machine(noise):
    verdicts = [versus(*Machine(noise, seed).race(0.005, 0.005)) for seed in range(200)]
    assert verdicts.count("tie") >= 0.97 * len(verdicts)


@pytest.mark.parametrize(
    ("noise", "ratio", "duration"), [("quiet", 1.03, 1), ("heavy tails", 2, 1), ("spikes", 3, 3)]
)
def test_a_real_difference_is_found_given_time_enough_for_the_noise(noise, ratio, duration):
    seconds = 0.005, 0.005 * ratio
    races = [Machine(noise, seed).race(*seconds, duration=duration) for seed in range(50)]
    assert sum(versus(fast, slow) == "faster" for fast, slow in races) >= 40
    assert not any(versus(slow, fast) == "faster" for fast, slow in races)


def test_a_clean_sweep_counts_from_the_fewest_rounds():
    assert versus([2] * FEWEST_ROUNDS, [1] * FEWEST_ROUNDS) == "slower"
    assert versus([2] * (FEWEST_ROUNDS - 1), [1] * (FEWEST_ROUNDS - 1)) == "tie"
    assert versus([1.005] * 100, [1] * 100) == "tie"


@pytest.mark.parametrize("seconds", [2e-5, 0.003, 4.0])
def test_the_median_is_right_at_any_speed_and_leaves_out_the_first_call(seconds):
    machine = Machine("quiet", 0)
    watch = Stopwatch(machine.work(seconds, first=30.0), machine.clock, 1.0)
    assert watch.first() == pytest.approx(30 + seconds, rel=0.01)
    watch.warm_up()
    start = machine.now
    [times] = interleave([watch.block], 1.0, clock=machine.clock)
    assert quartiles(times)[1] == pytest.approx(seconds, rel=0.01)
    assert len(times) >= FEWEST_ROUNDS
    assert machine.now - start < max(1.1, (FEWEST_ROUNDS + 0.5) * seconds)


def test_rounds_stop_before_the_limit():
    times = Machine("quiet", 0).race(10, 10, limit=70)
    assert [len(each) for each in times] == [3, 3]


def test_one_that_drops_out_keeps_no_times():
    machine, answers = Machine("quiet", 0), iter([1.0, 1.0, None])
    watch = Stopwatch(machine.work(0.01), machine.clock, 1.0)
    watch.warm_up()
    lost, kept = interleave([lambda: next(answers), watch.block], 1.0, clock=machine.clock)
    assert lost == []
    assert len(kept) >= FEWEST_ROUNDS
