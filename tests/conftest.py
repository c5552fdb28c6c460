import textwrap

import pytest


@pytest.fixture(scope="session", autouse=True)
def short_time_limit():
    """Long programs are thinned after one second here. The command itself keeps its ten."""
    from trainprobe.records import trial

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "SECONDS", 1.0)
        yield


@pytest.fixture(scope="session")
def runner():
    """One worker server for many tests, so that torch is imported once."""
    from trainprobe.runner.runner import Runner

    with Runner() as shared:
        yield shared


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a program into an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(*parts, name="train.py"):
        (tmp_path / name).write_text("".join(textwrap.dedent(part) for part in parts))
        return name

    return write
