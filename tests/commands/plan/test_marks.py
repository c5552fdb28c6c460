"""Answers in the program's own setting, and the time of the program as it is written."""

import pytest
from pytest import approx

from trainprobe import UsageError
from trainprobe.commands.plan import command

FOLDS = """
EPOCHS = 10
for fold in range(5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        for x in DataLoader(Data(40), 10):
            step(x)
            spend(100)
"""
ROLLOUTS = """
for iteration in range(int(sys.argv[1]) // 2048):
    spend(1000)
    for epoch in range(2):
        for x in torch.ones(24, 4).split(8):
            step(x)
"""


def on_a_card(planned, target, budget, **options):
    result = planned(target, budget, gpu="t4", **options)
    return result.results[0], " ".join(str(result).split())


def test_each_fold_runs_all_the_epochs(program, planned):
    plan, _ = on_a_card(planned, program(FOLDS), 15_000)
    assert (plan.epochs, plan.total_seconds) == (7, approx(7 * 5 * 400, rel=0.01))
    assert (plan.as_written_seconds, plan.as_written_fits) == (approx(20_000, rel=0.01), False)
    assert "step 150" in plan.as_written_reason


def test_a_marked_setting_is_found_and_filled_in(program, planned):
    plan, _ = on_a_card(planned, program(FOLDS), 15_000, set={"EPOCHS": "{epochs}"})
    assert (plan.marked_value, plan.fits_budget, plan.limited_by) == (7, True, "time")
    assert plan.total_seconds == approx(14_000, rel=0.01) and "EPOCHS=7" in plan.command_line


def test_rollouts_are_counted_by_the_outermost_loop(program, planned):
    plan, report = on_a_card(planned, f"{program(ROLLOUTS)} {2048 * 100}", 30_000)
    assert (plan.epochs, plan.as_written_seconds) == (28, approx(100_000, rel=0.01))
    assert "cut off" in report and any("{epochs}" in text for text in plan.warnings)
    assert "28 iterations of the loop at train.py" in report and "EPOCHS = " not in report


def test_steps_that_the_program_divides_up(program, planned):
    plan, _ = on_a_card(planned, f"{program(ROLLOUTS)} :steps:", 30_000)
    assert 26 <= plan.marked_value // 2048 <= 28
    assert plan.total_seconds == approx(plan.marked_value // 2048 * 1000, rel=0.01)


def test_an_earlier_stage_is_not_start_up(program, planned):
    stage = "for epoch in range({}):\n    for x in DataLoader(Data(40), 10): step(x); spend({})\n"
    plan, _ = on_a_card(planned, program(stage.format(2, 100), stage.format(8, 1000)), 100_000)
    assert (plan.epochs, plan.as_written_seconds) == (23, approx(32_800, rel=0.01))
    assert plan.parts_seconds["startup"] < 100 and "epochs" not in plan.settings


def test_epochs_that_grow_dearer_ask_for_a_mark(program, planned):
    loop = "for epoch in range(6):\n for x in DataLoader(Data(40), 10): step(x); spend(9 * epoch)"
    plan, _ = on_a_card(planned, program(loop), 300)
    assert plan.counted_loop and "epochs" not in plan.settings


def test_steps_are_not_rounded_to_a_few_epochs(program, planned):
    name = program("""
        batches = iter(DataLoader(Data(1000), 10))
        for count in range(20):
            step(next(batches))
            spend(100)
        """)
    assert on_a_card(planned, name, 16_850)[0].settings["steps"] == 160


def test_a_length_and_a_batch_size_together(program, planned):
    name = program("""
        for epoch in range(int(sys.argv[1])):
            for x in DataLoader(Data(32), int(sys.argv[2])):
                wide = torch.empty(len(x), 3 << 28, device=device)
                step(x)
                del wide
                spend(100)
        """)
    plan, _ = on_a_card(planned, f"{name} {{epochs}} {{batch}}", 8500)
    assert plan.settings == {"epochs": 10, "batch_size": 4}
    assert plan.command_line == "train.py 10 4"


def test_gpus_are_ranked_on_the_same_marked_value(program, planned, monkeypatch):
    early = []
    monkeypatch.setattr("sharing.Sharing.preview", lambda self, text: early.append(text))
    loop = ROLLOUTS.replace("1000", '1000 if "T4" in torch.cuda.get_device_name() else 250')
    result = planned(f"{program(loop)} {{steps}}", 11_000, gpu="t4,l4")
    t4, l4 = result.results
    assert early == [f"Plan on t4: {t4.marked_value:,} in {{steps}} at batch size {t4.batch_size}"]
    assert (t4.marked_value // 2048, l4.marked_value // 2048) == (10, approx(40, abs=2))
    assert [(r.gpu, r.marked_value, r.total_seconds) for r in result.ranking] == [
        ("l4", t4.marked_value, approx(2500, rel=0.01)),
        ("t4", t4.marked_value, approx(10_000, rel=0.01)),
    ]


def test_a_busy_machine_widens_the_range(program, planned, monkeypatch):
    monkeypatch.setattr(command, "slowdown", lambda: 2.0)
    plan, report = on_a_card(planned, program(FOLDS), 15_000)
    assert plan.total_range_seconds == approx((0.95 * 7000, 1.05 * 14_000), rel=0.01)
    assert "This machine is busy" in report


def test_a_mark_that_changes_nothing(program, planned):
    plan, _ = on_a_card(planned, f"{program(FOLDS)} {{epochs}}", "30d")
    assert (plan.verdict, plan.marked_value) == ("unknown", None)
    assert "does not change the run" in plan.reason


def test_too_little_time_for_one_marked_epoch(program, planned):
    plan, _ = on_a_card(planned, program(FOLDS), 1000, set={"EPOCHS": "{epochs}"})
    assert (plan.fits_budget, plan.marked_value) == (False, None)
    assert plan.smallest_budget_seconds == approx(2100, rel=0.02)


def test_the_loaders_rate_on_another_machine(program, planned):
    loop = "for epoch in range(100_000):\n    for x in DataLoader(Data(40, 50), 10): step(x)"
    plan, _ = on_a_card(planned, program(loop), "1h", loader_rate=1)
    assert plan.as_written_seconds == approx(100_000 * 40, rel=0.02)  # nearly all of them skipped


@pytest.mark.parametrize(
    ("words", "options"),
    [("{epochs} {steps}", {}), ("{epochs}", {"epochs": 3}), ("", {"loader_rate": 0})],
)
def test_wrong_usage(program, planned, words, options):
    with pytest.raises(UsageError):
        planned(f"{program(FOLDS)} {words}", "1h", **options)
