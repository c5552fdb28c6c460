"""What a plan recommends, among sizes, sample counts, stages and GPUs."""

import json
import os

import pytest
from pytest import approx

from trainprobe import UsageError
from trainprobe.units import format_duration

# Each sample takes 1 GiB, which the virtual GPU does not mind.
WIDE = """
size = int(sys.argv[1])
for epoch in range(3):
    for x in DataLoader(Data(1000, 1), size):
        wide = torch.empty(len(x), 1 << 28, device=device)
        step(x)
        del wide
        spend(50)
"""


def shown(result):
    return " ".join(str(result).split())


def test_the_grid_and_its_recommendation(program, planned):
    target, lists = (
        f"{program(WIDE)} {{batch}}",
        {"samples": "80,800,8000", "batch_sizes": "2,8,16"},
    )
    result = planned(target, 40_000, gpu="t4", epochs=5, **lists)
    (plan,) = result.results
    fitting = {(cell.samples, cell.batch_size) for cell in plan.grid if cell.fits}
    assert fitting == {(80, 2), (80, 8), (800, 8)}
    assert {cell.verdict for cell in plan.grid if cell.batch_size == 16} == {"oom"}
    assert (plan.samples, plan.batch_size, plan.epochs, plan.verdict) == (800, 8, 5, "fits")
    assert plan.total_seconds == approx(5 * 100 * 58, rel=0.02)
    assert "# t4: train.py 8 SAMPLES = 800 BATCH_SIZE = 8 EPOCHS = 5" in shown(result)
    saved = json.loads(result.to_json())["results"][0]
    assert {"total_seconds", "epochs", "step_seconds", "peak_device_bytes"} <= saved.keys()


def test_a_placeholder_gets_the_quickest_size_that_fits(program, planned):
    (plan,) = planned(f"{program(WIDE)} :batch:", "1d", gpu="t4").results
    assert (plan.verdict, plan.batch_size) == ("fits", max(c.batch_size for c in plan.grid))
    assert 8 < plan.batch_size < 15


def test_the_quickest_size_need_not_be_the_largest(program, planned):
    name = program(WIDE.replace("spend(50)", "spend(50 if size <= 8 else 500)"))
    assert planned(f"{name} :batch:", "1d", gpu="t4").results[0].batch_size == 8


@pytest.mark.parametrize("verdict", ["tight", "oom"])
def test_only_what_fits_in_memory_is_recommended(program, planned, verdict):
    target = f"{program(WIDE)} 8"
    peak = planned(target, "1d", gpu="t4").results[0].peak_device_bytes
    result = planned(target, "1d", gpu="t4", memory=peak + (1 << 22 if verdict == "tight" else -1))
    (plan,) = result.results
    assert (result.exit_status, plan.verdict, plan.epochs, plan.settings) == (1, verdict, 0, {})


# The first runs out of memory while it is watched; the second is projected to.
@pytest.mark.parametrize(("batches", "epochs"), [(6, 100), (300, 2)])
def test_growth_that_outlives_an_epoch_limits_the_epochs(program, planned, batches, epochs):
    name = program(f"""
        kept, loader = [], DataLoader(Data({batches}), 1)
        for epoch in range({epochs}):
            for x in loader:
                kept.append(torch.empty({(3000 << 18) // batches}, device=device))
                step(x)
        """)
    (plan,) = planned(name, "1d", gpu="t4").results
    assert (plan.verdict, plan.epochs, plan.limited_by) == ("fits", 4, "memory")
    assert plan.peak_allocated_bytes == approx(4 * 3000 << 20, rel=0.02)
    (plan,) = planned(name, "1d", gpu="t4", epochs=8, samples=batches).results
    assert (plan.verdict, plan.fits_budget) == ("oom", False)


def test_the_smallest_budget_that_is_named_is_enough(program, planned):
    target = f"{program(WIDE)} 8"
    result = planned(target, "25m", gpu="t4", reserve="10m")
    (plan,) = result.results
    least = format_duration(plan.smallest_budget_seconds)
    assert (result.exit_status, plan.epochs) == (1, 0)
    assert plan.smallest_budget_seconds == approx(1.05 * 125 * 58 + 600, rel=0.02)
    assert f"The smallest budget that would is {least}" in shown(result)
    enough = plan.smallest_budget_seconds * 1.01
    assert planned(target, enough, gpu="t4", reserve="10m").results[0].epochs == 1


def test_a_program_that_fails_cannot_be_planned(program, planned):
    result = planned(program("raise KeyError('lost')"), "1h", gpu="t4")
    assert (result.exit_status, result.results[0].total_seconds) == (3, None)
    assert "KeyError" in shown(result)


def test_gpus_are_ranked_on_the_same_work(script, planned):
    name = script("""
        import torch, trainprobe
        model = lambda: torch.nn.Sequential(*[torch.nn.Linear(1024, 1024)] * 40)
        job = trainprobe.Job(model, lambda n: torch.empty(n, 1024), samples=10**7)
        """)
    prices = "Tesla T4=0.01,h100=100"
    result = planned(f"{name}:job --batch-size 16384", "9h", gpu="t4,h100", price=prices)
    t4, h100 = result.results
    assert h100.epochs > t4.epochs
    assert t4.cost == approx(0.01 * t4.total_seconds / 3600)
    ranks = [(r.gpu, r.epochs, r.time_rank, r.cost_rank) for r in result.ranking]
    assert ranks == [("h100", t4.epochs, 1, 2), ("t4", t4.epochs, 2, 1)]


STAGES = """
def steady():
    spend(0.01)
    open("sample.txt", "w").close()

def flaky(index):
    spend(0.01)
    if index % 4 == 1:
        raise ValueError(f"no room for object {index}")
    return None if index % 4 == 3 else index

def broken():
    raise OSError("no background pictures")

def needy(image, mask):
    pass
"""


@pytest.fixture
def staged(clocked, program, planned):
    clocked("import time; time.perf_counter = lambda: spent[0]\n", STAGES, name="make.py")
    return lambda *stages: planned(f"{program(WIDE)} 8", "9h", gpu="t4", stages=stages)


def test_stages_count_successes_and_take_from_the_budget(staged):
    result = staged("make.py:flaky=4h", "make.py:steady=50000")
    flaky, steady = result.stages
    assert flaky.seconds_per_sample == approx(0.02, rel=0.11)
    assert 0.7 * 14_400 < flaky.samples * 0.02 < 14_400
    assert list(flaky.failures) == ["raised ValueError: no room for object 1", "returned None"]
    assert (steady.samples, steady.failures, steady.total_seconds) == (50_000, {}, approx(500))
    (plan,) = result.results
    assert plan.parts_seconds["stages"] == approx(flaky.total_seconds + 500)
    assert (plan.epochs, plan.settings["flaky_count"]) == (2, flaky.samples)
    assert not os.path.exists("sample.txt")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("broken", "never succeeded.*OSError: no background pictures.*Pass a function"),
        ("needy", r"needy\(\) or needy\(index\)"),
        ("stedy", "Did you mean steady"),
    ],
)
def test_a_stage_that_cannot_be_timed(staged, function, message):
    with pytest.raises(UsageError, match=message):
        staged(f"make.py:{function}=10m")
