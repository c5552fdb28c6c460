"""`data`, `program` and `learning`. The benchmark runs every spelling, and these tests a few."""

import check_projects
import pytest
from check_cases import CUDA, Case, after
from check_spellings import DATA, FAULTS, HEALTHY, ITEM, NEW, SAVE, STREAM, WORKERS, healthy
from sharing import Sharing

from trainprobe import fit
from trainprobe.commands.check.description import CheckResult
from trainprobe.records.checks import Check


@pytest.fixture
def run(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda case, **asked: case.run(runner, tmp_path, **asked)


@pytest.mark.parametrize(
    "name",
    [
        "bad label after a shift",
        "bad label in a validation that only counts",
        "bad label in a stream",
        "id beyond the vocabulary",
        "sample that raises in a worker",
        "sample of another shape",
        "infinity in the validation",
        "last batch of one",
        "save into no folder",
        "validation that calls numpy on the GPU",
        "step decay for each batch",
        "cosine by hand past its end",
        "warm-up stepped for each epoch",
        "left in evaluation mode",
        "loss by hand that broadcasts",
        "sigmoid twice",
        "steps up the gradient",
    ],
)
def test_fault(run, name):
    case = FAULTS[name]
    result = run(case, only=case.fails, steps=100 if "gradient" in name else 20)
    assert not (complaint := case.complaint(result)), complaint
    assert result.exit_status == 1
    assert "Traceback" in result.traceback or case.fails != "program"


@pytest.mark.parametrize(
    "name",
    [
        "labels that the loop mends",
        "missing values that the loop fills",
        "a file that workers could not share",
        "frozen batch norm",
        "evaluation mode for the last epochs",
        "a run that its own counter ends",
        "a test of the score",
    ],
)
def test_look_alike(run, name):
    result = run(HEALTHY[name], steps=12)
    assert not (complaint := HEALTHY[name].complaint(result)), complaint
    assert result.exit_status == 0


@pytest.mark.parametrize(
    "name",
    [
        "project: name misspelt after a rare branch",
        "project: one value too many",
        "project: the fiftieth sure answer",
        "project: fifty sure answers, after a long run",
        "project: a list that keeps up with the counter",
    ],
)
def test_whose_crash_it_is(run, name):
    case = (check_projects.FAULTS | check_projects.HEALTHY)[name]
    result = run(case, only="program")
    wanted = "fail" if case.fails else "skip" if "program" in case.skips else "pass"
    (program,) = (check for check in result.checks if check.name == "program")
    assert program.status == wanted, program.detail


@pytest.mark.parametrize(("line", "is_hinted"), [("found[0][99]", True), ("fond", False)])
def test_fit_says_when_guesses_may_have_caused_an_error(runner, script, line, is_hinted):
    target = script(f"""
        import torch
        net = torch.nn.Conv2d(64, 64, 3).cuda()
        scores = net(torch.ones(8, 64, 64, 64, device="cuda"))[:, 0, 0, 0]
        found = (scores.detach().cpu().numpy() > 9).nonzero()
        {line}
        """)
    (result,) = fit(target, gpu="t4", _caller=Sharing(runner)).results
    assert result.verdict == "unknown"
    assert ("only guessed" in result.reason) == is_hinted


def test_a_slow_program_that_takes_any_accelerator_ends_on_a_virtual_one(run):
    chosen = ('device = "cpu"', 'device = torch.accelerator.current_accelerator(True) or "cpu"')
    slow = after("step += 1", "        __import__('time').sleep(0.1)")
    result = run(healthy(chosen, slow, (SAVE, "assert loss.is_cuda")), only="program")
    assert (result.device, result.exit_status) == ("CPU", 0)


def test_a_complete_answer_and_its_plots(run):
    result = run(healthy(), thorough=True, strict=True, steps=12)
    assert (result.complete, result.exit_status) == (True, 0)
    assert [(each.role, each.read) for each in result.data] == [
        ("training", 480),
        ("validation", 96),
    ]
    (rates,) = result.learning_rates
    assert (rates.steps[-1], rates.values[0], len(result.losses)) == (240, 0.01, 12)
    assert rates.values[len(rates.values) // 2] == pytest.approx(0.005, rel=0.05)
    page = result.to_html()
    assert page.count("<polyline") == 3
    assert "Loss, by update" in page
    assert "Learning rate of Adam" in page


NOISE = [
    after("        self.x = torch.randn(count, 8)", "        self.dice = torch.Generator()"),
    (ITEM, "return self.x[index] + torch.rand(8, generator=self.dice), self.y[index]"),
]


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([after(DATA, "held.x[:7] = train.x[50:57]")], "7 of 96 samples read from the validation"),
        ([WORKERS, *NOISE], "draw the same random numbers"),
        ([WORKERS, *STREAM], "each give the same samples"),
        ([WORKERS, (ITEM, "return self.x[index] + torch.rand(8), self.y[index]")], ""),
    ],
)
def test_warnings_about_the_data(run, edits, words):
    result = run(healthy(("4, 480", "1, 96"), *edits), only="data")
    assert result.exit_status == 0
    assert [words in text for text in result.warnings] == [True] * bool(words)


def test_each_of_torchs_warnings_is_shown_once(run):
    case = healthy(("4, 480", "2, 48"), after("    score = evaluate()", "    F.softmax(x)"))
    (warning,) = run(case, only=NEW).warnings
    assert warning.startswith("torch warned at train.py:57: Implicit dimension")


def test_a_check_that_ran_out_of_time_is_in_the_headline(run):
    slow = after("scheduler.step()", "        __import__('time').sleep(0.4)")
    result = run(Case([slow]), only="finite,update", timeout=3)
    assert result.timed_out == ["finite", "update"]
    assert "INCOMPLETE: finite and update ran out of time" in " ".join(str(result).split())


@pytest.mark.parametrize(("complete", "status"), [(True, 0), (False, 3)])
def test_strict(complete, status):
    checks = [Check("finite", "pass", "")]
    assert CheckResult(checks=checks, complete=complete, strict=True).exit_status == status
    assert CheckResult(checks=checks, complete=complete).exit_status == 0


def test_a_probe_has_the_shape_that_was_measured(run):
    grows = after("x, y = x.to(device), y.to(device)", "        x = x.repeat(1 + 99 * epoch, 1)")
    case = Case([CUDA, grows, ("model(x), y", "model(x)[:6], y")])
    (probe,) = run(case, only="finite").probes
    assert (probe.shape, probe.warmup_seconds) == ("1194x8", None)
