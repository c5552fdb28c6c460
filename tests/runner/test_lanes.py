"""Simulated trials run side by side where there is room, and timed ones never do."""

import threading
import time
from concurrent.futures import CancelledError

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.runner import lanes
from trainprobe.runner.runner import Runner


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


def test_a_trial_whose_result_is_not_taken_is_ended(script, monkeypatch):
    monkeypatch.setattr("trainprobe.runner.runner.cores", lambda: 2)
    names = script("import threading; threading.Event().wait()"), script("print(7)", name="b.py")
    endless, short = (Where("t4", timeout=60).trials(make_target(name))[0] for name in names)
    has_begun, endings = threading.Event(), []

    def attempt(trial):
        if trial is None:
            return has_begun.wait()
        try:
            endings.append(runner.run(trial).ending)
        except CancelledError:
            endings.append("cancelled")

    with Runner(progress=lambda text: has_begun.set()) as runner:
        results = runner.each(attempt, [None, endless])
        next(results)
        began = time.monotonic()
        results.close()
        assert endings == ["cancelled"] and time.monotonic() - began < endless.timeout
        assert runner.run(short).output.strip() == "7"
