"""Every planted fault fails the right check and names its cause, and no healthy program fails."""

import pytest
from check_cases import FAULTS, HEALTHY, Case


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


def test_trained_weights_that_an_adapter_would_lose(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = Case([("optimizer = ", "base.lm_head.requires_grad_(True)\noptimizer = ")], "lora")
    (warning,) = case.run(runner, tmp_path, only="reload").warnings
    assert "leaves out base_model.model.lm_head.weight," in warning
