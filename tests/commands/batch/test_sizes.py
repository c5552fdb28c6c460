"""The pure search, against made-up memory curves."""

import random
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprobe.commands.search.sizes import EXACT, Probe, bracket, next_size


def run(probe, sizes=range(1, 2**24), is_costly=False):
    """The answer, and the outcome of every size that was tried."""
    probes = []
    while (size := next_size(probes, sizes, is_costly=is_costly)) is not None:
        assert size in sizes and size not in [p.size for p in probes]
        probes.append(probe(size))
        assert len(probes) < 100
    low, _ = bracket(probes)
    return low.size if low and low.outcome == "good" else None, {p.size: p.outcome for p in probes}


def curve(answer, fixed=0.2, power=1.0, noise=0.0, figures=True, seed=0):
    def probe(size):
        load = fixed + (1 - fixed) * (size / (answer + 0.5)) ** power
        load *= 1 + noise * random.Random(size * 1000 + seed).uniform(-1, 1)
        if load <= 1:
            return Probe(size, "good", load, fixed * 0.7)
        return Probe(size, "over", load, fixed * 0.7) if figures else Probe(size, "over")

    return probe


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    answer=st.integers(0, 100_000),
    fixed=st.floats(0, 0.95),
    power=st.sampled_from([0.5, 1, 2, 3]),
    noise=st.sampled_from([0, 0.02, 0.3]),
    figures=st.booleans(),
    step=st.sampled_from([1, 8]),
    last=st.sampled_from([8, 100, 2**24]),
    is_costly=st.booleans(),
)
def test_the_answer_was_run_and_the_next_size_ruled_out(
    answer, fixed, power, noise, figures, step, last, is_costly
):
    sizes = range(step, last + 1, step)
    found, tried = run(curve(answer, fixed, power, noise, figures), sizes, is_costly)
    if found is None:
        assert tried[sizes[0]] == "over"
    else:
        assert tried[found] == "good"
        following = min((size for size in tried if size > found), default=found)
        assert found == sizes[-1] or tried[following] == "over"
        assert following - found <= max(step, found // 100 if is_costly or found > EXACT else 0)


@pytest.mark.parametrize("answer", [900, 1_016, 5_400, 7_000_000])
def test_a_costly_search_ends_with_one_trial_on_either_side(answer):
    found, tried = run(curve(answer, noise=0.002), is_costly=True)
    assert sum(abs(size / answer - 1) < 0.05 for size in tried) == 2
    assert found == pytest.approx(answer, rel=0.01)


def test_a_size_of_millions_is_not_narrowed_to_the_last_digit():
    found, tried = run(curve(7_000_000, noise=0.002))
    assert found == pytest.approx(7_000_000, rel=0.01) and len(tried) <= 11


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["good", "over", "error"]), min_size=1, max_size=60))
def test_it_ends_whatever_the_outcomes(outcomes):
    found, tried = run(lambda n: Probe(n, outcomes[n - 1]), range(1, len(outcomes) + 1))
    assert (found is None) == ("good" not in tried.values())
    assert found in (None, len(outcomes)) or tried[found + 1] != "good"


@pytest.mark.parametrize(("power", "figures", "most"), [(1, True, 5), (2, True, 6), (1, False, 6)])
def test_few_trials_are_needed(power, figures, most):
    curves = [curve(n, power=power, noise=0.005, figures=figures, seed=n) for n in range(2, 300, 7)]
    assert mean(len(run(probe)[1]) for probe in curves) <= most


def failing(probe, fails):
    return lambda size: Probe(size, "error") if fails(size) else probe(size)


@pytest.mark.parametrize(
    ("answer", "fails", "expected"),
    [
        (2, lambda n: n == 1, 2),  # batch norm
        (1, lambda n: n == 1, None),
        (300, lambda n: n < 32, 300),  # an image too small for the model
        (300, lambda n: n == 128, 300),  # a last batch of one sample
        (5000, lambda n: n > 512, 512),  # the longest sequence
        (300, lambda n: n > 1, 1),  # samples that cannot be stacked
    ],
)
def test_errors_do_not_end_the_search(answer, fails, expected):
    found, tried = run(failing(curve(answer), fails))
    assert found == expected and len(tried) <= 9


def test_a_costly_search_does_not_creep_down_a_shallow_slope():
    def probe(size):
        if size <= 15_500:
            return Probe(size, "good", size / 17_500)
        return Probe(size, "over", 1.005 + size / 10**7)

    patient, costly = (run(probe, is_costly=flag) for flag in (False, True))
    assert patient[0] == 15_500 and 15_500 >= costly[0] > 15_350 and len(costly[1]) <= 13
