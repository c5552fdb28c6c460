"""The command, its options, its choice of device, and programs that cannot be checked."""

import pytest
from check_cases import FAULTS, MPS, Case, after
from command import trainprobe

from trainprobe import UsageError, check
from trainprobe.commands.check.description import CheckResult
from trainprobe.commands.check.devices import named_devices
from trainprobe.commands.check.keep import Keep
from trainprobe.commands.options.setup import make_target
from trainprobe.records.checks import CHECKS, Check


def test_a_failure_through_the_real_command(tmp_path):
    FAULTS["optimizer not restored"].write(tmp_path)
    (tmp_path / "last.pt").write_text("the user's own")
    words = ["--resume-args", "--resume last.pt", "--skip", "export", "train.py"]
    run = trainprobe("check", *words, cwd=tmp_path)
    assert run.status == 1
    statuses = [(each["name"], each["status"]) for each in run.json["checks"]]
    wanted = ["pass", "pass", "pass", "fail", "skip", "pass", "pass", "pass"]
    assert statuses == list(zip(CHECKS, wanted, strict=True))
    assert (run.json["command"], run.json["parameters"]) == ("check", 227)
    assert "torch" in run.json["environment"]
    assert "FAILED on CPU" in run.text
    assert "Save and load optimizer.state_dict()" in run.text
    assert (tmp_path / "last.pt").read_text() == "the user's own"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (after("scheduler.step()", "        1 / (1 - epoch)"), "ZeroDivisionError"),
        (("range(start, 3)", "range(0)"), "without a training step"),
    ],
)
def test_no_training_is_no_answer(runner, tmp_path, monkeypatch, edit, words):
    monkeypatch.chdir(tmp_path)
    result = Case([edit]).run(runner, tmp_path)
    assert result.exit_status == 3
    assert {each.status for each in result.checks} == {"skip"}
    assert words in result.reason
    assert ("1 / (1 - epoch)" in result.traceback) == (words == "ZeroDivisionError")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (None, "--resume-args"),
        ("--resume other.pt", "did not write other.pt, only last.pt"),
        ("--no-such-flag", "status 2"),
    ],
)
def test_resume_that_cannot_be_tested(runner, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = Case().run(runner, tmp_path, only="resume", resume_args=arguments)
    assert (result.checks[3].status, result.exit_status) == ("skip", 3)
    assert words in result.checks[3].detail


def test_a_device_that_only_a_failure_reveals(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = Case([('"cpu"', '"cu" + "da"')]).run(runner, tmp_path, only="update")
    assert (result.basis, result.exit_status) == ("simulated", 0)
    assert "answers to cuda" in result.assumptions[0]


def test_mps_has_no_float64(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = Case([MPS, ("x.to(device)", "x.double().to(device)")]).run(runner, tmp_path)
    assert (result.device, result.exit_status) == ("virtual mps device", 3)
    assert "MPS has no float64" in result.reason


@pytest.mark.parametrize(
    ("source", "arguments", "named"),
    [
        ("torch.cuda.manual_seed(0)  # no cuda is needed", "", set()),
        ("model.cuda()", "", {"cuda"}),
        ("from parts import helper", "", {"mps"}),
        ("default = 'cuda:0'", "--device=cpu", set()),
        ("default = 'cuda:0'", "--device mps", {"mps"}),
    ],
)
def test_named_devices(script, tmp_path, source, arguments, named):
    (tmp_path / "parts").mkdir()
    script("DEVICE = 'mps'", name="parts/helper.py")
    assert named_devices(make_target(script(source), arguments)) == named


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"only": "updates"}, "Did you mean update"),
        ({"only": "finite", "skip": "finite"}, "both"),
        ({"steps": 0}, "--steps"),
        ({"exporter": "jit"}, "--exporter"),
        ({"opset": 0}, "--opset"),
        ({"dynamic": "x"}, "INPUT:AXIS"),
        ({"resume_args": "'open"}, "cannot be split"),
        ({"gpu": "t4,l4"}, "one GPU"),
        ({"force": True}, "--keep"),
        ({"keep": "train.py/inside"}, "not a folder"),
    ],
)
def test_bad_options(script, options, words):
    with pytest.raises(UsageError, match=words):
        check(script("pass"), **options)


@pytest.mark.parametrize("steps", [None, 2])
def test_a_job_that_does_not_train_is_refused(steps):
    with pytest.raises(UsageError, match="Leave out --inference"):
        check("torchvision:squeezenet1_1 --inference", steps=steps)


@pytest.mark.parametrize(
    ("statuses", "required", "status"),
    [
        ("pass skip", [], 0),
        ("skip skip", [], 3),
        ("pass skip", ["update"], 3),
        ("fail skip", [], 1),
    ],
)
def test_a_skip_is_never_a_pass(statuses, required, status):
    checks = [Check(name, each, "") for name, each in zip(CHECKS, statuses.split(), strict=False)]
    assert CheckResult(checks=checks, required=required).exit_status == status


def test_keep_expands_the_home_folder(tmp_path, monkeypatch):
    source, home = tmp_path / "scratch", tmp_path / "home"
    source.mkdir()
    (source / "model.pt").write_text("new")
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    assert Keep("~/kept").copy_from(source) == [str(home / "kept" / "model.pt")]


def test_keep_overwrites_only_when_forced_and_never_through_a_link(tmp_path):
    source, folder, precious = tmp_path / "scratch", tmp_path / "kept", tmp_path / "best.pt"
    source.mkdir()
    (source / "model.pt").write_text("new")
    precious.write_text("trained")
    keep = Keep(folder)
    folder.mkdir()
    (folder / "model.pt").symlink_to(precious)  # it appears while the check runs
    with pytest.raises(UsageError, match="would overwrite"):
        keep.copy_from(source)
    Keep(folder, force=True).copy_from(source)
    assert ((folder / "model.pt").read_text(), precious.read_text()) == ("new", "trained")
