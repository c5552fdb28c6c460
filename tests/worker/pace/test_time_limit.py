import pytest

from trainprobe.worker.pace import budget


@pytest.mark.parametrize(
    ("worked", "expected"),
    [(4, 4), (96, 6), (0, 2)],
    ids=["a shared core", "sixteen spinning threads", "waiting"],
)
def test_what_six_seconds_count_for(monkeypatch, worked, expected):
    monkeypatch.setattr(budget, "_cpu", iter([0, worked]).__next__)
    monkeypatch.setattr(budget, "_wall", iter([0, 6]).__next__)
    limit = budget.Budget(10)
    limit.start()
    assert limit.seconds() == expected
