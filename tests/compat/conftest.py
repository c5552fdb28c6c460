import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from trainprobe.cli import delivery, main
from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with the scripts in it, which no test may change."""
    folder = shutil.copytree(Path(__file__).with_name("scripts"), tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    yield folder
    assert contents() == before


@pytest.fixture
def fit(runner, tmp_path, monkeypatch):
    """The first result of `trainprobe fit`. The command borrows a server that has its imports."""
    monkeypatch.setattr(delivery, "Runner", lambda *args, **kwargs: contextlib.nullcontext(runner))
    saved = tmp_path / "result.json"

    def run(line, gpu="a10"):
        words = ["fit", "--gpu", gpu, "--no-advice", "--json", str(saved), *line.split()]
        monkeypatch.setattr(sys, "argv", ["trainprobe", *words])
        with pytest.raises(SystemExit) as ending:
            main.main()
        result = json.loads(saved.read_text())["results"][0]
        assert ending.value.code == {"oom": 1, "unknown": 3}.get(result["verdict"], 0)
        return result

    return run


@pytest.fixture
def probe(runner):
    """Assesses a command line on an A10."""

    def run(line, **options):
        (trial,) = Where("a10", **options).trials(make_target(line))
        return assess(runner, trial)

    return run
