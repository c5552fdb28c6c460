import shutil
from pathlib import Path

import pytest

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
def probe(runner):
    """Assesses a command line on an A10."""

    def run(line, **options):
        (trial,) = Where("a10", **options).trials(make_target(line))
        return assess(runner, trial)

    return run
