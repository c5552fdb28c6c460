import shlex
from pathlib import Path

import pytest

from trainprobe.errors import UsageError
from trainprobe.records.trial import Target
from trainprobe.runner.targets import command_line, parse_target

VARIABLES = {"A": "1", "B": ""}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pkg").mkdir()
    files = {
        "train.py": "BATCH = 8",
        "run.sh": "",
        "pkg/__init__.py": "raise SystemExit('the supervisor must not import this')",
        "pkg/train.py": "LR = 1",
        "ok.ipynb": '{"cells": [{"cell_type": "code", "source": "!ls\\nN = 1"}]}',
        "cut.ipynb": '{"cells": [',
        "list.ipynb": "[]",
    }
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train.py -m x", Target("script", "train.py", ("-m", "x"))),
        ("python3 -u train.py", Target("script", "train.py")),
        ("python -m pkg.train 1", Target("module", "pkg.train", ("1",))),
        ("-m json.tool", Target("module", "json.tool")),
        ("python -W ignore -X dev -uB train.py", Target("script", "train.py")),
        ("A=1 B= python train.py c=2", Target("script", "train.py", ("c=2",), {}, None, VARIABLES)),
        ("PYTHONPATH=pkg -m train", Target("module", "train", variables={"PYTHONPATH": "pkg"})),
        ("pytest -q", Target("command", "pytest", ("-q",))),
        ("ok.ipynb", Target("notebook", "ok.ipynb")),
        ("train.py:job", Target("job", "train.py:job")),
        ("hf:org/x --batch-size :batch:", Target("job", "hf:org/x", ("--batch-size", ":batch:"))),
    ],
)
def test_forms(line, expected):
    assert parse_target(line.split()) == expected
    assert parse_target(shlex.split(command_line(expected))) == expected


def test_settings_and_quoting():
    target = parse_target(["train.py", "a b"], {"BATCH": 4})
    assert command_line(target) == "--set BATCH=4 train.py 'a b'"
    assert parse_target(["-m", "pkg.train"], ["LR=a=b"]).settings == {"LR": "a=b"}
    assert parse_target(["ok.ipynb"], ["N=2"]).settings == {"N": "2"}


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("", [], "Name a target"),
        ("trian.py", [], r"Did you mean train\.py"),
        ("pkg", [], "is a folder.*train.py"),
        ("run.sh", [], "shell script"),
        ("srun python train.py", [], "Leave out srun"),
        ("deepspeed --gpus 2 train.py", [], "deepspeed: unrecognized arguments: --gpus"),
        ("pytest", ["A=1"], "no constants"),
        ("--gpus t4", [], "Unknown option"),
        ("-m", [], "needs the name"),
        ("-m pkg.nothing", [], "No module named"),
        ("-m train.py", [], "leave out -m"),
        ("-m pkg", [], "without a __main__"),
        ("cut.ipynb", [], "Cannot read"),
        ("list.ipynb", [], "not a version 4 notebook"),
        ("tim:resnet50", [], "Unknown kind"),
        ("timm:", [], "Name a model"),
        ("gone.py:job", [], "No such file"),
        ("timm:resnet50 --batch-size many", [], "batch-size"),
        ("timm:resnet50", ["A=1"], "no constants"),
        ("train.py", ["BATCH"], "NAME=VALUE"),
        ("train.py", ["SIZE=1"], "It assigns: BATCH"),
        ("train.py:job", ["SIZE=1"], "It assigns: BATCH"),
    ],
)
def test_bad_input(line, settings, message):
    with pytest.raises(UsageError, match=message):
        parse_target(line.split(), settings)
