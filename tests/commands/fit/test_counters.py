"""A thinned loop takes the program's own counters along, and stops where they matter."""

# ruff: noqa: E501 (programs are quoted whole)

import re

import pytest

EPOCHS = """
class State: steps = 0
state, n, left = State(), 0, 700_000
def due(count, every): return count % every == 0
for epoch in range(100):
    for x in DataLoader(Samples(10_000)):
        {}
"""
BIG = "batch(1 << 30)"


@pytest.mark.parametrize(
    ("body", "step"),
    [
        ("step(batch(8 if n < 555_555 else 1 << 20)); n += 1", 555_556),
        (f"step(x.cuda()); state.steps = state.steps + 1; due(state.steps, 77_777) and {BIG}", 77_778),
        (f"step(x.cuda()); n += 512\n        if n in (5120 * 3000, 512 * 45_678): n > 2e7 and {BIG}", 45_679),
        (f"step(x.cuda()); left -= 1\n        if left <= 0: {BIG}", 700_001),
        ("step(batch(min(8 + n, 1 << 20))); n += 1", None),
    ],
    ids=["threshold", "in a helper", "milestones", "countdown", "no test"],
)  # fmt: skip
def test_what_a_counter_brings_about_is_found_at_its_step(program, body, step):
    fit = program(EPOCHS.format(body))
    assert (fit.verdict, fit.complete) == ("oom", False)
    assert step is None or f"step {step:,}" in fit.reason


def test_a_counter_of_updates_under_accumulation(program):
    fit = program("""
        updates = 0
        for index, x in enumerate(DataLoader(Samples(10**6))):
            model(x.cuda()).sum().backward()
            if index % 4 == 3:
                optimizer.step(); optimizer.zero_grad()
                updates += 1
                if updates == 123_456: batch(1 << 30)
    """)
    assert fit.verdict == "oom"


def test_what_the_run_never_comes_to_is_not_visited(program):
    fit = program(
        EPOCHS.format(f"step(x.cuda()); n += 1\n        if n > 10**6: {BIG}") + "print(n)"
    )
    assert fit.verdict == "fits" and fit.output.split()[-1] == "1000000"


@pytest.mark.parametrize("ending", ["n < 300_000", "True"])
def test_a_while_loop_is_taken_to_its_own_end(program, ending):
    fit = program(f"""
        n = 0
        while {ending}:
            step(batch(8))
            n += 1
            if n > 299_999: break
    """)
    assert "of 300,000 steps" in fit.incomplete_reasons[0]


def test_a_counter_that_must_match_a_list_is_left_alone(program):
    fit = program("""
        n, losses = 0, []
        for x in DataLoader(Samples(10**6)):
            losses.append(step(x.cuda()).item())
            n += 1
            losses[n - 1]
        step(batch(1 << 20))
    """)
    assert fit.verdict == "oom"


@pytest.mark.parametrize(
    "loop",
    [
        "for n, x in enumerate(tqdm(loader, disable=True))",
        "for n, x in zip(range(10**6), (x for _ in range(99) for x in DataLoader(Samples(50_000))))",
        "for n in numpy.arange(10**6)",
    ],
    ids=["progress bar", "several passes", "array"],
)
def test_a_loops_own_number_is_the_real_runs(program, loop):
    fit = program(f"""
        import numpy
        from tqdm import tqdm
        loader = DataLoader(Samples(10**6))
        {loop}:
            step(batch(1 << 20 if n == 777_777 else 8))
    """)
    assert fit.verdict == "oom" and "step 777,778" in fit.reason


@pytest.mark.parametrize(("kept", "expected"), [("copies", "oom"), ("copies[-2:]", "fits")])
def test_what_rare_work_keeps_is_projected_by_its_share(program, kept, expected):
    fit = program(f"""
        n, copies = 0, []
        for epoch in range(10):
            for x in DataLoader(Samples(10**5)):
                step(x.cuda())
                n += 1
                if n % 20_000 == 0:
                    copies = {kept} + [batch(1 << 17)]
    """)
    assert fit.verdict == expected
    assert expected == "fits" or fit.peak_allocated_bytes == pytest.approx(50 << 29, rel=0.05)


def test_steps_are_counted_at_their_rate_once_a_buffer_has_filled(program):
    fit = program("""
        for tick in range(2_000_000):
            if tick > 20_000 and tick % 10 == 0:
                step(batch(8))
    """)
    total = re.search(r"of about ([\d,]+) steps", fit.incomplete_reasons[0])[1].replace(",", "")
    assert int(total) == pytest.approx(198_000, rel=0.05)


def test_a_run_that_ends_just_after_a_loops_second_iteration(program):
    fit = program("""
        n, batches = 0, iter(DataLoader(Samples(100)))
        for _ in range(2):
            step(next(batches).cuda())
            n += 1
        next(batches, n > 5)
    """)
    assert (fit.verdict, fit.updates) == ("fits", 2)
