"""The whole program runs. Past the time limit it is thinned, and the answer says so."""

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
    assert fit.complete is False and "of 50,000 steps" in fit.incomplete_reasons[0]
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(4): model(batch(8)).sum().backward()\n  optimizer.step()",
        "for x in DataLoader(Samples(10**5)): step(x.cuda())",
    ],
)
def test_an_endless_loop_is_ended_and_the_answer_is_not_complete(program, body):
    fit = program(f"while True:\n  {body}")
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert "unknown length" in fit.incomplete_reasons[0]


COUNTED = """
    {name} = 0
    for x in DataLoader(Samples({samples})):
        step(x.cuda())
        {name} += 1
        if {name} % 2 == 0: batch(8)
        if {name} % 7000 == 0: print({name})
        if {test}: batch(1 << 30)
"""


@pytest.mark.parametrize("name", ["n", "global_step"])
@pytest.mark.parametrize(
    ("test", "expected"),
    [("{} % 90 == 0", "oom"), ("{} == 900", "fits"), ("False and {} % 9 == 0", "fits")],
)
def test_a_branch_runs_exactly_if_the_real_run_takes_it(program, name, test, expected):
    fit = program(COUNTED.format(name=name, samples=100, test=test.format(name)))
    assert (fit.verdict, fit.complete) == (expected, True)
    assert expected == "fits" or "step 91" in fit.reason


def test_a_branch_that_thinning_missed_is_named(program, line):
    fit = program(COUNTED.format(name="n", samples=10**6, test="str(n) == '900000'"))
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert fit.incomplete_reasons[-1] == f"{line('900000')} never ran"


GUESSED = """
    best, waited = 9e9, 0
    for epoch in range(20):
        loss = step(batch(4096)).item()
        if loss != loss or loss > 1e9:
            raise ValueError("diverged")
        if loss < best:
            best, waited = loss, 0
        else:
            waited += 1
            if waited > 5:
                print(f"stopping in epoch {{epoch}}")
                break
        {}
"""


def test_early_stopping_leaves_the_answer_complete(program):
    assert program(GUESSED.format("pass")).complete


def test_work_that_waits_for_a_loss_does_not(program, line):
    fit = program(GUESSED.format("if loss < 0.01: step(batch(1 << 20))"))
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert fit.incomplete_reasons[0].startswith(f"{line('0.01')} never ran")


@pytest.mark.parametrize(("copies", "complete"), [(1, True), (4096, False)])
def test_a_size_that_a_guess_decides_is_tried_at_both_ends(program, copies, complete):
    fit = program(f"""
        step(batch(8))
        sure = model(batch(4096)).sigmoid()[:, 0] > 0.95
        batch(4096)[sure].repeat({copies}, 1)
    """)
    assert (fit.verdict, fit.complete) == ("fits", complete)
    assert complete or "the verdict is oom" in fit.incomplete_reasons[0]


def test_work_that_waits_for_the_clock_comes_at_the_cards_pace(program):
    fit = program("""
        import time
        began = time.time()
        for _ in range(100):
            step(batch(65536))
            if time.time() - began > 10:
                batch(1 << 30)
            torch.cuda.synchronize()
    """)
    assert (fit.verdict, fit.complete) == ("oom", True)
    step = int(fit.reason.partition("step ")[2].split()[0]) - 2  # the one before had not finished
    plain = program("for _ in range(5): step(batch(65536))")
    assert step * plain.step_seconds == pytest.approx(10, rel=0.1)


def test_a_failure_is_placed_by_the_programs_own_epoch_and_step(program):
    fit = program("""
        for epoch in range(10, 20):
            for x in DataLoader(Samples(12)):
                step(batch(8 if epoch < 15 else 1 << 20))
    """)
    assert "in the forward phase of epoch 15, step 61 " in fit.reason


def test_work_after_training_is_called_that(program):
    fit = program("""
        for _ in range(10):
            step(batch(8))
        copies = [torch.empty(1 << 24, device="cuda") for _ in range(4)]
    """)
    assert fit.peak_phase == fit.phases[-1].name == "after training"
    assert fit.breakdown_bytes["other"] == 256 * MIB


def test_the_batch_size_comes_from_the_tensors(program):
    fit = program("""
        class Pair(nn.Linear):
            def forward(self, columns):
                return sum(super(Pair, self).forward(column["x"]).sum() for column in columns)
        Pair(1024, 8).cuda()([{"x": batch(64)}, {"x": batch(64)}]).backward()
        optimizer.step()
    """)
    assert fit.batch_size == 64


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
    assert fit.verdict != "fits" and not fit.complete


def test_a_loop_in_a_library_is_stopped_and_says_what_it_missed(program, line):
    fit = program("""
        import collections, itertools
        collections.deque(map(lambda _: step(batch(8)), itertools.count()), maxlen=0)
    """)
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert fit.not_reached == ["evaluation", "saving"] and "Stopped at train.py" in fit.covers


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
    assert fit.verdict == "fits" and "reached" in fit.output and "failed" not in fit.covers


def test_a_recurrence_unrolled_by_hand_is_never_cut(program):
    fit = program("""
        x = batch(1024)
        for _ in range(2000):
            x = model(x)
        x.sum().backward()
    """)
    assert fit.verdict == "oom"


def test_a_failure_caused_by_thinning_is_not_blamed_on_the_program(program):
    fit = program("""
        losses = [step(x.cuda()).item() for x in DataLoader(Samples(10**6))]
        assert len(losses) == 10**6
    """)
    assert (fit.verdict, fit.complete) == ("fits", False)
    assert "AssertionError" in fit.incomplete_reasons[-1]


def test_a_failure_of_its_own_after_skipped_calls_is(program):
    fit = program("""
        for index in range(100):
            step(batch(8))
        {}["lr"]
    """)
    assert fit.verdict == "unknown" and "KeyError" in fit.reason


def test_kept_evaluation_outputs_are_projected_over_the_loader(program, line):
    fit = program("""
        step(batch(8))
        with torch.no_grad():
            outputs = [model(x.cuda()).clone() for x in DataLoader(Samples(64 * 10**5), 64)]
    """)
    (growth,) = fit.growth
    assert (fit.verdict, fit.complete, fit.peak_phase) == ("oom", False, "evaluation")
    assert (growth.iterations, growth.bytes_per_iteration) == (10**5, MIB // 4)
    assert growth.line == fit.oom_line == line("outputs =")
    assert fit.peak_allocated_bytes == pytest.approx(10**5 * MIB / 4, rel=0.01)
    assert sum(fit.breakdown_bytes.values()) == fit.peak_device_bytes


LONG = """
    kept = {}
    for index in range(10**5):
        step(batch(8))
        {}
"""


@pytest.mark.parametrize(
    ("kept", "body", "mebibytes"),
    [
        ("[]", "if index % 10 == 0: kept.append(batch(128))", 5000),
        ("[]", "kept.append(batch(2048)); len(kept) < 20 or kept.clear()", 160),
        ("batch(0)", "kept = torch.cat([kept, batch(8)])", 6250),
        ("batch(0)", "kept = torch.cat([batch(256), kept])[: 20 * 256]", 40),
    ],
    ids=["now and then", "emptied", "concatenated", "capped"],
)
def test_growth_is_projected_as_it_would_go_on(program, kept, body, mebibytes):
    fit = program(LONG.format(kept, body))
    assert fit.peak_allocated_bytes / MIB == pytest.approx(mebibytes + 80, rel=0.1, abs=20)


def test_outputs_that_stay_through_the_next_epoch_add_to_its_peak(program):
    body = epochs(3, training="step(batch(65536))", evaluation="outputs.append(output.clone())")
    plain = program(body.replace("outputs.append(output.clone())", "pass"))
    gained = program(body).peak_allocated_bytes - plain.peak_allocated_bytes
    assert gained == pytest.approx(250 * MIB, rel=0.02)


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
            kept.append(batch(64))
    """)
    steps = int(fit.reason.partition("after about ")[2].split()[0].replace(",", ""))
    assert (fit.verdict, steps) == ("unknown", pytest.approx(59_000, rel=0.02))
