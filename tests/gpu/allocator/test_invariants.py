"""Random workloads, with every invariant checked after every call."""

import random
from itertools import pairwise

import pytest

from trainprobe.gpu.allocator.blocks import Block
from trainprobe.gpu.allocator.caching import CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import MIB, AllocatorConfig

CAPACITY = 301 * MIB
EXPANDABLE = "expandable_segments:True"
OPTIONS = [
    "",
    EXPANDABLE,
    "max_split_size_mb:32",
    f"{EXPANDABLE},max_split_size_mb:40",
    f"{EXPANDABLE},large_segment_size_mb:14",
    "roundup_power2_divisions:4",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
]


def check(cuda: CachingAllocator, live: list[Block]) -> None:
    segments, stats = cuda.segments(), cuda.stats()
    for before, after in pairwise(segments):
        assert before["address"] + before["total_size"] <= after["address"]
    for segment in segments:
        assert segment["blocks"][0]["address"] == segment["address"]
        for before, after in pairwise(segment["blocks"]):
            assert before["address"] + before["size"] == after["address"]
            assert not before["state"] == after["state"] == "inactive"

    blocks = [(block, segment["stream"]) for segment in segments for block in segment["blocks"]]
    assert [
        (block["address"], block["size"], stream)
        for block, stream in blocks
        if block["state"] == "active_allocated"
    ] == sorted((block.address, block.size, block.stream) for block in live)
    assert all(block.size >= block.requested and block.address % 512 == 0 for block in live)
    free = sorted(block["size"] for block, _ in blocks if block["state"] == "inactive")
    assert sorted(size for pool in cuda._pools() for size, _, _ in pool.free) == free

    for name, key in (
        ("allocated_bytes", "allocated_size"),
        ("active_bytes", "active_size"),
        ("requested_bytes", "requested_size"),
        ("reserved_bytes", "total_size"),
    ):
        assert stats[f"{name}.all.current"] == sum(segment[key] for segment in segments)
        assert stats[f"{name}.all.current"] <= stats[f"{name}.all.peak"]
    assert cuda.allocated == stats["allocated_bytes.all.current"]
    assert cuda.reserved == stats["reserved_bytes.all.current"]
    assert cuda.peak_allocated <= cuda.peak_reserved <= CAPACITY


def act(cuda: CachingAllocator, live: list[Block], rng: random.Random) -> None:
    roll = rng.random()
    if roll < 0.55 or not live:
        size = rng.randint(1, rng.choice([2000, MIB, 12 * MIB, 120 * MIB]))
        try:
            live.append(cuda.malloc(size, rng.choice([0, 0, 0, 1])))
        except OutOfMemory as error:
            assert error.tried >= size
            # Nothing that could have been given back may remain.
            assert all(segment["allocated_size"] for segment in cuda.segments())
    elif roll < 0.85:
        cuda.free(live.pop(rng.randrange(len(live))))
    elif roll < 0.92:
        cuda.record_stream(rng.choice(live), rng.randrange(3))
    elif roll < 0.98:
        cuda.complete_events(rng.choice([None, 0, 1, 2]))
    else:
        cuda.empty_cache()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [*([each] for each in OPTIONS), OPTIONS], ids=str)
def test_invariants_hold(options: list[str], seed: int) -> None:
    rng = random.Random(seed)
    cuda, live, changes = CachingAllocator(CAPACITY), [], []
    cuda.on_segment = lambda address, change, stream: changes.append(change)
    for step in range(300):
        if step % 30 == 0:  # a script may change the settings while it runs
            cuda.config = AllocatorConfig.parse(rng.choice(options))
        act(cuda, live, rng)
        check(cuda, live)
        assert sum(changes) == cuda.reserved
    assert cuda.ooms

    for block in live:
        cuda.free(block)
    cuda.empty_cache()
    assert (cuda.allocated, cuda.reserved, cuda.segments()) == (0, 0, [])
