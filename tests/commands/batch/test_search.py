"""Searches over small scripts on the virtual GPU."""

from dataclasses import replace

import pytest

from trainprobe import UsageError
from trainprobe.commands.batch.command import Limits, check_target, search_all
from trainprobe.commands.fit.command import assess_all
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.changes import Size
from trainprobe.records.trial import Target
from trainprobe.worker.processes import cores

# About 8 MiB for each sample, so a batch of some tens fills 1 GiB.
MODEL = """
    import sys, torch
    from torch import nn
    N = int(sys.argv[1].removeprefix("batch="))
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(n):
        optimizer.zero_grad()
        model(torch.empty(n, 640, 64, device="cuda")).sum().backward()
        optimizer.step()
"""
STEPS = """
    for _ in range(3):
        step(N)
"""


@pytest.fixture
def find(runner, script, trial):
    def find(*parts, memory="1GiB", word="{batch}", **limits):
        first = trial([script(MODEL, *parts), word], memory)
        result = search_all(runner, [first], Limits(**limits))
        return result.results[0], result.exit_status

    return find


def test_the_size_fits_and_the_next_does_not(find, runner, trial):
    answer, status = find(STEPS, word="batch=:batch:")
    size = answer.batch_size
    assert (status, answer.verdict, answer.limited_by) == (0, "fits", "memory")
    assert answer.command_line == f"python train.py batch={size}"
    same, larger = (assess(runner, trial(f"train.py {n}")).fit for n in (size, size + 1))
    assert (same.verdict, same.peak_device_bytes) == ("fits", answer.peak_device_bytes)
    assert larger.verdict in ("tight", "oom")


def test_a_fraction_and_a_multiple(find):
    answer, _ = find(STEPS, memory="2GiB", fraction=0.6, multiple_of=8)
    peaks = {each.size: each.peak_device_bytes for each in answer.trials}
    assert answer.limited_by == "fraction" and all(size % 8 == 0 for size in peaks)
    assert answer.peak_device_bytes <= 0.6 * 2**31 < peaks[answer.batch_size + 8]


def test_the_users_maximum(find):
    answer, _ = find(STEPS, min=10, max=12)
    assert (answer.batch_size, answer.limited_by) == (12, "max")


@pytest.mark.parametrize(("samples", "drop_last"), [(20, False), (5, True)])
def test_the_data_set_is_the_limit(find, samples, drop_last):
    answer, _ = find(f"""
        for _ in range(2):
            for x in torch.utils.data.DataLoader(range({samples}), N, drop_last={drop_last}):
                step(len(x))
        with torch.no_grad():
            model(torch.empty(1, 64, device="cuda"))
    """)
    assert (answer.batch_size, answer.limited_by) == (samples, "dataset")


def test_data_without_a_loader_runs_out(find):
    answer, _ = find("""
        for _ in range(3):
            step(min(N, 20))
    """)
    assert (answer.batch_size, answer.limited_by) == (20, "plateau")


def test_a_batch_that_comes_up_short_is_disclosed(find):
    answer, _ = find("N = min(N, 20)", STEPS, max=22)
    assert answer.warnings == ["At 22, the model was given a batch of only 20."]


@pytest.mark.parametrize("effective", [None, 64])
def test_a_placeholder_that_changes_nothing(find, effective):
    answer, status = find("N = 4", STEPS, effective=effective)
    assert (status, answer.batch_size, answer.limited_by) == (3, None, "no-effect")
    assert answer.verdict == "unknown" and "changes nothing" in answer.reason


def test_nothing_fits(find):
    answer, status = find(
        "model.register_buffer('table', torch.empty(2**29, device='cuda'))", "\nmodel.cuda()", STEPS
    )
    assert (status, answer.batch_size, answer.verdict) == (1, None, "oom")
    assert "Nothing fits: at 1 " in answer.limit and "are weights (2.00 GiB)" in answer.limit


def test_another_error_is_reported_as_itself(find):
    answer, status = find("raise KeyError('labels')")
    assert (status, answer.batch_size, answer.limited_by) == (3, None, "error")
    assert "KeyError" in answer.reason


def test_an_error_above_some_size(find):
    answer, _ = find("assert N <= 16, 'only 16 positions'", STEPS)
    assert (answer.batch_size, answer.limited_by) == (16, "error")
    assert "only 16 positions" in answer.limit


def test_an_error_at_a_data_sets_length_is_found_at_once(find):
    answer, _ = find(
        """
    loader = lambda count: torch.utils.data.DataLoader(torch.zeros(count, 64), N)
    for x in loader(60_000):
        model(x.cuda()).sum().backward()
        optimizer.step()
    with torch.no_grad():
        model(next(iter(held_out := loader(3_217))).cuda()).view(N)
        for x in held_out:
            model(x.cuda())
    """,
        memory="4GiB",
    )
    assert (answer.batch_size, answer.limited_by) == (3_217, "error")
    assert len(answer.trials) <= 7


def test_a_size_that_the_program_halves_has_not_run(find):
    answer, _ = find(
        """
        for _ in range(3):
            try:
                step(N)
            except torch.OutOfMemoryError:
                N = 2
        """,
        multiple_of=200,
    )
    assert answer.batch_size is None and "caught an out-of-memory" in answer.trials[0].note


def test_an_effective_batch_counts_the_gradients_that_stay(runner, script, trial):
    script("""
        import torch, trainprobe
        def model():
            layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
            return torch.nn.Sequential(layer, *[torch.nn.Tanh() for _ in range(8)])
        batch = lambda n: torch.empty(n, 64, 4096, device="cuda")
        job = trainprobe.Job(model, batch, samples=1000)
    """)
    answer = search_all(runner, [trial("train.py:job")], Limits(effective=192)).results[0]
    size, steps = answer.batch_size, answer.accumulation_steps
    assert size * steps == 192 and steps > 2 and answer.updates_per_epoch == 6
    assert answer.command_line == f"train.py:job --batch-size {size} --accumulate {steps}"
    by_hand = assess(runner, trial(answer.command_line)).fit
    without = assess(runner, trial(f"train.py:job --batch-size {size}")).fit
    assert by_hand.verdict == "fits"
    assert answer.peak_allocated_bytes == pytest.approx(by_hand.peak_allocated_bytes, rel=0.01)
    assert answer.peak_allocated_bytes > without.peak_allocated_bytes + 2**25


def with_size(target, size):
    return Size(size).edit(target)


def test_where_the_size_goes():
    marked = Target("script", "t.py", ("--side=3x{batch}x{batch}",), {"N": ":batch:"})
    assert with_size(marked, 4) == Target("script", "t.py", ("--side=3x4x4",), {"N": "4"})
    job = Target("job", "hf:gpt2", ("--batch-size", "2", "--steps", "3", "--batch-size=5"))
    assert with_size(job, 4).args == ("--steps", "3", "--batch-size", "4")
    assert with_size(Target("job", "hf:gpt2", ("--seq-len", "{batch}")), 4).args[1:] == ("4",)


def test_wrong_usage(runner, script, trial):
    name = script("")
    with pytest.raises(UsageError, match="Mark the number"):
        check_target(trial(name).target, Limits())
    with pytest.raises(UsageError, match="trainprobe batch"):
        assess_all(runner, [trial([name, "{batch}"])], None)
    wrong = [{"min": 0}, {"max": 2.5}, {"fraction": 0}, {"min": 9, "max": 15, "multiple_of": 8}]
    for limits in [*wrong, {"effective": 7, "multiple_of": 2}]:
        with pytest.raises(UsageError):
            Limits(**limits)


# Each epoch ends in work on the host, which takes a guide past its time.
SLOW_EPOCHS = """
    import time
    for epoch in range(3):
        for _ in range(4):
            step(TRAIN)
        began = time.process_time()
        while time.process_time() < began + 0.1:
            pass
    with torch.no_grad():
        model.eval()(torch.empty(SCORE, 640, 64, device="cuda"))
"""


def test_a_guide_stops_after_its_first_epoch(runner, script, trial):
    whole = trial([script(MODEL, "TRAIN = SCORE = N", SLOW_EPOCHS), "8"], "1GiB")
    record = runner.run(replace(whole, pace=whole.pace.guide()))
    assert (record.ending, record.findings.updates) == ("stopped", 4)


@pytest.mark.parametrize("sizes", ["N, 4 * N", "2, N"], ids=["more", "only"])
def test_a_size_that_matters_after_the_guides_have_stopped(find, runner, trial, sizes):
    answer, _ = find(f"TRAIN, SCORE = {sizes}", SLOW_EPOCHS)
    size = answer.batch_size
    same, larger = (assess(runner, trial(f"train.py {n}")).fit for n in (size, size + 1))
    assert (answer.limited_by, answer.peak_phase, answer.complete) == ("memory", "evaluation", True)
    assert same.verdict == "fits" != larger.verdict


def test_what_no_size_can_hold_includes_the_end_of_the_run(find):
    answer, status = find("TRAIN, SCORE = 200 + N, 1000", SLOW_EPOCHS)
    assert (status, answer.batch_size, answer.peak_phase) == (1, None, "evaluation")


def test_a_spare_core_does_not_change_the_answer(find, runner, monkeypatch):
    alone, _ = find(STEPS)
    asked = []
    monkeypatch.setattr("trainprobe.commands.search.search._WORTH_A_CORE", 0)
    monkeypatch.setattr(runner, "has_spare_lane", lambda trial: not asked.append(trial))
    assert find(STEPS)[0].batch_size == alone.batch_size and asked


def test_a_guide_goes_on_past_a_short_last_batch(runner, script, trial):
    program = """
        import time
        for epoch in range(4):
            for x in torch.utils.data.DataLoader(range(30), N):
                step(len(x))
                began = time.process_time()
                while time.process_time() < began + 0.2:
                    pass
    """
    updates = []
    for size in ("6", "7"):  # five batches, either way
        whole = trial([script(MODEL, program), size])
        updates.append(runner.run(replace(whole, pace=whole.pace.guide())).findings.updates)
    assert updates[0] <= 6 and 7 <= updates[1] <= 9


def test_only_a_short_trial_has_fewer_workers(runner, script, trial):
    program = """
        class Counts(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: torch.utils.data.get_worker_info().num_workers
        loader = torch.utils.data.DataLoader(Counts(), num_workers=N)
        print(max(int(count) for count in loader), loader.num_workers)
    """
    many = cores() + 1
    whole = trial([script(MODEL, program, "    step(1)"), str(many)])
    runs = whole, replace(whole, pace=whole.pace.quick())
    said = [runner.run(each).output.splitlines()[-1] for each in runs]
    assert said == [f"{many} {many}", f"{max(cores() - 1, 1)} {many}"]


def test_a_size_at_which_the_program_is_very_slow_is_not_waited_for(
    runner, script, trial, monkeypatch
):
    program = """
        import time
        for _ in range(3):
            step(2 + N // 32)
            began = time.process_time()
            while time.process_time() < began + N / 500:
                pass
    """
    monkeypatch.setattr("trainprobe.commands.search.reach._CLEAR_SECONDS", 0.3)
    monkeypatch.setattr(runner, "has_spare_lane", lambda trial: False)
    first = replace(trial([script(MODEL, program), "{batch}"], "8GiB"), timeout=60)
    result = search_all(runner, [first], Limits())
    answer = result.results[0]
    assert (answer.batch_size, answer.limited_by, result.exit_status) == (128, "time", 0)
    assert answer.incomplete_reasons == ["a larger size may fit too"] and not answer.complete
    assert "Larger sizes were not tried: at 1024," in answer.limit and "--timeout" in answer.limit


def test_a_long_run_is_thinned_sooner_after_a_slow_search(runner, script, trial):
    whole = trial([script(MODEL, "for _ in range(10**7): step(N)"), "2"])
    paces = (replace(whole.pace, seconds=2, spent=spent) for spent in (0, 30))
    usual, later = (runner.run(replace(whole, pace=pace)).findings for pace in paces)
    assert later.position == usual.position and later.updates < usual.updates / 2


def test_only_guides_share_what_datasets_has_mapped(runner, script, trial, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"n": [1, 2, 3]}).save_to_disk(tmp_path / "data")
    program = f"""
        import datasets
        data = datasets.load_from_disk({str(tmp_path / "data")!r})
        data = data.map(lambda row: print("mapping") or {{"n": row["n"] + 1}})
        step(sum(data["n"]))
    """
    whole = trial([script(MODEL, program), "2"])
    guide = replace(whole, pace=whole.pace.guide())
    records = [runner.run(each) for each in (guide, guide, whole)]
    assert [record.findings.batch_size for record in records] == [9, 9, 9]
    assert ["mapping" in record.output for record in records] == [True, False, True]
    assert not list((tmp_path / "data").glob("cache*"))


def test_the_answer_counts_the_memory_that_a_shared_map_takes(find, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"n": [4, 5]}).save_to_disk(tmp_path / "data")
    program = f"""
    import datasets
    def embed(row):
        return {{"n": torch.empty(1 << 29, dtype=torch.uint8, device="cuda").dim()}}
    datasets.load_from_disk({str(tmp_path / "data")!r}).map(embed, new_fingerprint="embedded")
    """
    answer, _ = find(program, STEPS, memory="2GiB", max=10)
    assert answer.batch_size == 10 and answer.peak_allocated_bytes > 1 << 29
