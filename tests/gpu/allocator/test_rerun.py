"""Recorded allocations at other capacities."""

import random

import pytest

from trainprobe.gpu.allocator.config import MIB
from trainprobe.gpu.allocator.rerun import Rerun
from trainprobe.records.activity import Activity, Allocation

SETTINGS = [
    {},
    {"max_split_size": 40 * MIB},
    {"expandable_segments": True},
    {"per_process_memory_fraction": 0.9, "garbage_collection_threshold": 0.6},
]


def recorded(rng, settings):
    activity, live = Activity(allocator_settings=settings), []
    for tick in range(1, 200):
        if len(live) > rng.randint(0, 20):
            live.pop(rng.randrange(len(live))).died = tick
            continue
        size = rng.randint(1, rng.choice([1, 10, 100]) * MIB)
        live.append(Allocation(size, size, 0, 0, tick, None, "", is_optional=rng.random() < 0.1))
        activity.allocations.append(live[-1])
    return activity


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: next(iter(each), "default"))
@pytest.mark.parametrize("seed", range(5))
def test_what_it_remembers_is_what_it_would_find_again(settings, seed):
    rng = random.Random(seed)
    activity = recorded(rng, settings)
    rerun = Rerun(activity)
    most = rerun.reserved(None) // MIB
    capacities = [rng.randint(most // 4, most + 50) * MIB - rng.randint(0, 1) for _ in range(80)]
    found = [rerun.reserved(capacity) for capacity in capacities]
    assert found == [Rerun(activity).reserved(capacity) for capacity in capacities]
    assert None in found and any(found)
