"""Simulated trials run side by side where there is room, and timed ones never do."""

import threading
import time

import pytest

from trainprobe.runner import lanes


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(lanes, "cores", lambda: 2)
    monkeypatch.setattr(lanes.psutil, "cpu_percent", lambda *args, **kwargs: [100.0, 0.0])
    monkeypatch.setattr(lanes, "_free_memory", lambda: 10 << 30)


def most_at_once(largest, kinds):
    pool, running, seen = lanes.Lanes(), [], []
    pool.largest = largest

    def trial(kind):
        with pool.alone() if kind == "timed" else pool.shared(lambda lane: None) as lane:
            running.append((kind, lane))
            time.sleep(0.2)
            seen.append(list(running))
            running.remove((kind, lane))

    threads = [threading.Thread(target=trial, args=[kind]) for kind in kinds]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == len(kinds)
    for together in seen:
        assert len({lane for _, lane in together}) == len(together)
        assert len(together) == 1 or "timed" not in [kind for kind, _ in together]
    return max(map(len, seen))


@pytest.mark.parametrize(("largest", "expected"), [(1 << 30, 2), (6 << 30, 1), (0, 1)])
def test_lanes_follow_the_cores_and_the_memory(machine, largest, expected):
    assert most_at_once(largest, ["simulated"] * 4 + ["timed", "simulated"]) == expected
