"""Long programs are shortened without hiding what fails late."""

import pytest

MIB = 1 << 20
EPOCHS = """
    training = DataLoader(Samples(64_000), 64)
    validation = DataLoader(Samples(64_000), 64)
    kept = []
    for epoch in range({epochs}):
        model.train()
        {each_epoch}
        for x in training:
            loss = step(x.cuda())
            {training}
        model.eval()
        outputs = []
        with torch.no_grad():
            for x in validation:
                output = model(x.cuda())
                {evaluation}
        assert len(training) == 1000
        torch.save(model.state_dict(), "last.pt")
"""


def epochs(epochs=50, each_epoch="pass", training="pass", evaluation="pass"):
    return EPOCHS.format(**locals())


def test_validation_saving_and_the_second_epoch_are_reached(program, tmp_path):
    fit = program(epochs())
    assert (fit.verdict, fit.not_reached, fit.growth) == ("fits", [], [])
    assert [phase.name for phase in fit.phases][-3:] == ["evaluation", "saving", "second epoch"]
    assert fit.updates < 200 and "of 1,000 batches" in fit.covers
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(4): model(batch(8)).sum().backward()\n  optimizer.step()",
        "for x in DataLoader(Samples(10**5)): step(x.cuda())",
    ],
)
def test_an_endless_loop_around_one_that_ends_is_stopped(program, body):
    fit = program(f"while True:\n  {body}")
    assert fit.verdict == "fits" and "Stopped at" in fit.covers


COUNTED = """
    done = 0
    for x in DataLoader(Samples(10**5)):
        step(x.cuda())
        done += 1
        if done % 2 == 0: batch(8)
        if done % 700 == 0: print(done)
        if done % 900 == 0: {work}
        if done >= 5000: raise SystemExit(torch.save(done, "last.pt"))
"""


@pytest.mark.parametrize(("work", "expected"), [("batch(1 << 30)", "oom"), ("batch(8)", "fits")])
def test_a_branch_that_waits_for_the_programs_own_counter_is_run(program, work, expected):
    fit = program(COUNTED.format(work=work))
    assert fit.verdict == expected and not [text for text in fit.warnings if "branch" in text]


def test_a_branch_that_cannot_run_early_is_named(program, line):
    fit = program(COUNTED.format(work="batch([8][900 - done])"))
    (warning,) = [text for text in fit.warnings if "branch" in text]
    assert fit.verdict == "fits" and f"at {line('% 900')}" in warning


def test_a_metric_over_the_whole_validation_set_gets_all_of_it(program):
    fit = program("""
        for x in DataLoader(Samples(10**6)):
            step(x.cuda())
        with torch.no_grad():
            scores = [model(x.cuda()).cpu() for x in DataLoader(Samples(2000), 8)]
        torch.cat(scores)[:, 0, 0] == torch.zeros(2000)
        step(batch(1 << 20))
    """)
    assert fit.verdict == "oom"


def test_growth_in_episodes_of_unknown_length_is_not_taken_for_a_fit(program):
    fit = program("""
        import itertools
        replay = []
        for episode in range(100):
            for t in itertools.count():
                step(batch(8))
                replay.append(batch(8))
                if t == 5000: break
    """)
    assert fit.verdict == "unknown" and "how long the loop is" in fit.reason


def test_a_loop_that_cannot_be_shortened_is_stopped_and_says_what_it_missed(program, line):
    fit = program("""
        while True:
            step(batch(8))
    """)
    assert (fit.verdict, fit.not_reached) == ("fits", ["evaluation", "saving"])
    assert f"Stopped at {line('optimizer.step')}" in fit.covers


@pytest.mark.parametrize(
    "body",
    [
        "for size in (8, 8, 1 << 20):\n  for _ in range(30): step(batch(size))",
        "for _ in range(10**5): step(batch(8))\nstep(batch(1 << 20))",
        "for i in range(20): step(batch([8, 1 << 20][i == 13]))",
        "for i in range(10**5): step(batch(8 + 10 * i))",
        "for i in range(10**5):\n  step(batch(8))\n  if i % 5000 == 4999: step(batch(1 << 20))",
        "for i, x in enumerate(DataLoader(Samples(10**5))):\n"
        "  step(x.cuda())\n  if i and i % 5000 == 0: step(batch(1 << 20))",
        "for epoch in range(90):\n  if epoch == 30: big = batch(1 << 22)\n"
        "  for x in DataLoader(Samples(10**5)): step(x.cuda())",
    ],
    ids=["sizes", "after", "short", "curriculum", "periodic", "enumerate", "epoch"],
)
def test_what_comes_later_is_found(program, body):
    assert program(body).verdict == "oom"


def test_next_in_a_counted_loop_always_gets_a_batch(program):
    fit = program("""
        batches = iter(DataLoader(Samples(10**5), 8))
        for i in range(10**4):
            step(next(batches).cuda())
            if i == 777:
                print("reached")
    """)
    assert fit.verdict == "fits" and "reached" in fit.output and not fit.warnings


def test_a_recurrence_unrolled_by_hand_is_never_cut(program):
    fit = program("""
        x = batch(1024)
        for _ in range(2000):
            x = model(x)
        x.sum().backward()
    """)
    assert fit.verdict == "oom"


def test_a_failure_caused_by_shortening_is_not_blamed_on_the_program(program):
    fit = program("""
        losses = [step(x.cuda()).item() for x in DataLoader(Samples(100))]
        assert len(losses) == 100
    """)
    assert (fit.verdict, fit.updates) == ("fits", 100)


def test_kept_evaluation_outputs_are_projected_over_the_loader(program, line):
    fit = program(epochs(evaluation="outputs.append(output.repeat(1, 1, 100))"))
    (growth,) = fit.growth
    assert (fit.verdict, fit.peak_phase) == ("oom", "evaluation")
    assert (growth.iterations, growth.outlives_epoch) == (1000, False)
    assert growth.bytes_per_iteration == 25 * MIB
    assert growth.line == fit.oom_line == line("outputs.append")
    assert sum(fit.breakdown_bytes.values()) == fit.peak_device_bytes


def test_outputs_that_stay_through_the_next_epoch_add_to_its_peak(program):
    body = epochs(training="step(batch(65536))", evaluation="outputs.append(output.clone())")
    plain = program(body.replace("outputs.append(output.clone())", "pass"))
    gained = program(body).peak_allocated_bytes - plain.peak_allocated_bytes
    assert gained == pytest.approx(250 * MIB, rel=0.02)


def test_a_projection_matches_the_full_run(program):
    body = """
        kept = []
        for x in DataLoader(Samples({count}), 1):
            step(x.cuda())
            kept.append(batch(256))
    """
    projected, whole = program(body.format(count=400)), program(body.format(count=40))
    assert projected.growth and not whole.growth
    gained = projected.peak_allocated_bytes - whole.peak_allocated_bytes
    assert gained == pytest.approx(360 * MIB, abs=2 * MIB)


def test_growth_that_outlives_an_epoch_is_projected_over_the_epochs(program):
    leak = "kept.append(batch(256))"
    assert program(epochs(5, training=leak)).verdict == "fits"
    assert program(epochs(5, training=leak), epochs=50).verdict == "oom"
    (growth,) = program(epochs(50, training=leak)).growth
    assert (growth.outlives_epoch, growth.iterations) == (True, 50_000)
    assert program(epochs(50, each_epoch="kept.clear()", training=leak)).verdict == "fits"


def test_growth_by_the_epoch(program):
    assert program(epochs(200, each_epoch="kept.append(batch(32768))")).verdict == "oom"


def test_validation_without_no_grad_keeps_every_graph(program):
    fit = program("""
        step(batch(8))
        model.eval()
        total = 0
        for x in DataLoader(Samples(10**7), 1024):
            total += model(x.cuda()).mean()
    """)
    assert (fit.verdict, fit.growth[0].phase) == ("oom", "evaluation")


def test_a_bounded_queue_is_not_a_leak(program):
    fit = program("""
        from collections import deque
        recent = deque(maxlen=20)
        for _ in range(10**5):
            step(batch(8))
            recent.append(batch(1024))
    """)
    assert (fit.verdict, fit.growth) == ("fits", [])


def test_a_leak_in_a_loop_of_unknown_length_is_not_called_fits(program):
    fit = program("""
        kept = []
        while True:
            step(batch(8))
            kept.append(batch(1024))
    """)
    assert fit.verdict == "unknown" and "runs out after about 3," in fit.reason


@pytest.mark.parametrize("usual", ["10", "10 + index % 7"])
def test_one_rare_long_batch_is_found_and_run(program, usual):
    fit = program(f"""
        data = Samples(2000, rows=lambda index: 1 << 20 if index == 1500 else {usual})
        for x in DataLoader(data, 1, collate_fn=lambda samples: samples[0]):
            step(x.cuda())
    """)
    assert fit.verdict == "oom"
    assert any("2,000 of 2,000 batches (100%)" in text for text in fit.assumptions)


def test_varying_batches_are_not_mistaken_for_growth(program):
    fit = program("""
        data = Samples(3000, rows=lambda index: 1000 + index)
        for x in DataLoader(data, 1, collate_fn=lambda samples: samples[0]):
            x = x.cuda()
            step(x)
    """)
    assert (fit.verdict, fit.growth) == ("fits", [])


@pytest.mark.parametrize(
    "training",
    ["for x in loader: step(x.cuda())", "for _ in range(2000): step(next(batches).cuda())"],
)
def test_a_loader_that_was_evaluated_first_still_trains_on_its_largest_batch(program, training):
    fit = program(f"""
        loader = DataLoader(Samples(2000, lambda index: 20_000 if index == 900 else 8))
        with torch.no_grad():
            for x in loader:
                model[0](x[:, :8].cuda())
        batches = iter(loader) if {"next" in training} else None
        {training}
    """)
    assert fit.peak_allocated_bytes > 400 * MIB
