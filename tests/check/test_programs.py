"""Every planted fault fails the right check and names its cause, and no healthy program fails."""

import pytest
from check_cases import FAULTS, HEALTHY


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = FAULTS[name]
    result = case.run(runner, tmp_path, only=("finite", case.fails))
    assert not (complaint := case.complaint(result)), complaint
    assert result.exit_status == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = HEALTHY[name].run(runner, tmp_path)
    assert not (complaint := HEALTHY[name].complaint(result)), complaint
    assert result.exit_status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
