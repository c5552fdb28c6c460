"""The measured step, and the input pipeline."""

import pytest
from pytest import approx

from trainprobe.commands.batch.command import Limits, search_all
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.speed.pipeline import fed, scaled
from trainprobe.commands.speed.seconds import Seconds
from trainprobe.commands.speed.timed import assess_timed
from trainprobe.records.loops import Feed


def timed(runner, target, gpu=None, cpus=None):
    (trial,) = Where(gpu, None if gpu else "cpu").trials(make_target(target))
    return assess_timed(runner, trial, cpus=cpus).fit


def test_the_step_is_a_median_without_warm_up_or_waiting(program, runner):
    name = program("""
        for index, x in enumerate(DataLoader(Data(1000, 30), 10)):
            spend({0: 9000, 3: 500}.get(index, 0))
            step(x)
        """)
    fit = timed(runner, name)
    assert (fit.basis, fit.step_seconds) == ("measured", approx(100, rel=0.02))
    assert fit.step_range_seconds[0] <= fit.step_seconds <= fit.step_range_seconds[1]
    assert fit.samples_per_second == approx(0.1, rel=0.02)
    assert fit.input.sets_pace and fit.input.samples_per_second == approx(10 / 400, rel=0.02)
    assert any("sets the pace" in text and "num_workers" in text for text in fit.warnings)


def test_inference_has_a_step_too(clocked, runner):
    name = clocked("""
        import torch
        model = torch.nn.Linear(4, 4).eval()
        model.register_forward_hook(lambda *_: spend(20))
        for x in torch.utils.data.DataLoader(torch.ones(1000, 4), 10):
            model(x)
        """)
    fit = timed(runner, name)
    assert (fit.step_seconds, fit.input.sets_pace) == (approx(20, rel=0.05), False)


def test_a_search_times_only_its_answer_and_without_the_tracker(script, runner, monkeypatch):
    name = script("""
        import sys, time, torch
        from torch.utils._python_dispatch import is_in_torch_dispatch_mode
        now = [0.0]
        time.perf_counter = lambda: now[0] + 1
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(1000):
            loss = model(torch.ones(int(sys.argv[1]), 4)).sum()
            now[0] += 0.003 if is_in_torch_dispatch_mode() else 0.001
            loss.backward()
            optimizer.step()
        """)
    asked, run = [], runner.run
    monkeypatch.setattr(runner, "run", lambda trial, why: asked.append(trial) or run(trial))
    trials = Where(device="cpu").trials(make_target(f"{name} :batch:"))
    (answer,) = search_all(runner, trials, Limits(max=4)).results
    assert answer.step_seconds == approx(0.001)
    assert sum(bool(each.task.timing and each.task.timing.step_seconds) for each in asked) == 1


@pytest.mark.parametrize("samples", [40, 4000])
def test_workers_are_timed_and_their_batches_keep_their_order(program, runner, samples):
    name = program(f"""
        class Waiting(Data):
            def __getitem__(self, index):
                time.sleep(0.02)
                return torch.full((4,), float(index))
        for index, x in enumerate(DataLoader(Waiting({samples}), 4, num_workers=2)):
            assert index > 4 or x[0, 0] == 4 * index
            step(x)
        """)
    fit = timed(runner, name, gpu="t4", cpus=999)
    assert (fit.verdict, fit.input.workers, fit.input.basis) == ("fits", 2, "estimated")
    assert fit.input.sets_pace and fit.input.batch_seconds > 0.01  # prefetched ones take none


@pytest.mark.parametrize(
    ("busy", "workers", "cores", "cpus", "seconds"),
    [
        (8, 8, 16, 2, 4),  # fewer cores than workers
        (8, 8, 16, 64, 1),  # no more workers to use them
        (2, 8, 2, 4, 0.5),
        (2, 8, 2, 64, 0.25),
        (0.1, 8, 2, 64, 1),  # they wait for a disk
        (0.1, 8, 16, 2, 1),
    ],
)
def test_scaling_to_other_cores(busy, workers, cores, cpus, seconds):
    assert scaled(Feed(1, busy, 8), workers, cores, cpus) == seconds


def test_workers_overlap_with_the_step():
    step = Seconds(2, 3, 4)
    assert fed(step, Feed(1, 2, 8), 2, 8, None) == step
    assert fed(step, Feed(10, 2, 8), 2, 8, None).likely == 10
    assert fed(step, Feed(10, 2, 8), 2, 8, 1).high == 24  # all on one core
