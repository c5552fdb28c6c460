"""The allocator's rules, one hand-worked case each."""

import pytest

from trainprobe.gpu.allocator.caching import CachingAllocator, OutOfMemory
from trainprobe.gpu.allocator.config import MIB, AllocatorConfig


def allocator(capacity_mib: int | None = None, options: str = "") -> CachingAllocator:
    return CachingAllocator(capacity_mib and capacity_mib * MIB, AllocatorConfig.parse(options))


def cache(cuda: CachingAllocator, *sizes_mib: int) -> None:
    for block in [cuda.malloc(size * MIB) for size in sizes_mib]:
        cuda.free(block)


def segments_mib(cuda: CachingAllocator) -> list[float]:
    """From the highest address, which is the oldest segment."""
    return [segment["total_size"] / MIB for segment in reversed(cuda.segments())]


def largest_free_block(cuda: CachingAllocator) -> int:
    blocks = (block for segment in cuda.segments() for block in segment["blocks"])
    return max((block["size"] for block in blocks if block["state"] == "inactive"), default=0)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
    ],
)
def test_first_allocation(size: int, allocated: int, reserved: int) -> None:
    cuda = allocator()
    block = cuda.malloc(size)
    assert (block.size, block.requested) == (allocated, size)
    assert (cuda.allocated, cuda.reserved) == (allocated, reserved)
    assert block.address and block.address % 512 == 0


def test_best_fit_then_newest_segment() -> None:
    cuda = allocator()
    cache(cuda, 100, 30, 30)
    assert segments_mib(cuda) == [100, 30, 30]
    assert cuda.malloc(25 * MIB).address == cuda.segments()[0]["address"]


def test_releases_the_cache_before_it_fails() -> None:
    cuda = allocator(100)
    cache(cuda, 40, 40, 1)
    cuda.malloc(90 * MIB)
    assert (segments_mib(cuda), cuda.retries, cuda.ooms) == ([90], 1, 0)
    with pytest.raises(OutOfMemory) as error:
        cuda.malloc(2 * MIB)
    assert (error.value.tried, cuda.retries, cuda.ooms) == (20 * MIB, 2, 1)


@pytest.mark.parametrize(
    ("options", "fits"),
    [("", False), ("max_split_size_mb:50", True), ("expandable_segments:True", True)],
)
def test_one_small_block_pins_a_segment_unless_configured(options: str, fits: bool) -> None:
    cuda = allocator(150, options)
    cache(cuda, 100)
    cuda.malloc(2 * MIB)
    if fits:
        assert cuda.malloc(110 * MIB).size == 110 * MIB
    else:
        with pytest.raises(OutOfMemory):
            cuda.malloc(110 * MIB)


def test_oversize_blocks_are_reused_whole_and_released_first() -> None:
    cuda = allocator(220, "max_split_size_mb:50")
    cache(cuda, 100, 20)
    block = cuda.malloc(81 * MIB)
    assert block.size == 100 * MIB
    cuda.free(block)
    cuda.malloc(80 * MIB)
    assert segments_mib(cuda) == [100, 20, 80]
    cuda.malloc(60 * MIB)
    assert (segments_mib(cuda), cuda.retries) == ([20, 80, 60], 0)
    assert cuda.stats()["oversize_segments.current"] == 2


def test_expandable_segment_unmaps_and_refills_interior_pages() -> None:
    cuda = allocator(None, "expandable_segments:True")
    first, middle, _ = (cuda.malloc(size * MIB) for size in (10, 60, 10))
    assert segments_mib(cuda) == [80]
    cuda.free(middle)
    cuda.empty_cache()
    assert segments_mib(cuda) == [20, 20]
    assert cuda.malloc(25 * MIB).address == first.address + 10 * MIB
    assert segments_mib(cuda) == [20, 40]


def test_expandable_segment_keeps_its_growing_end_free() -> None:
    cuda = allocator(None, "expandable_segments:True")
    hole, _ = cuda.malloc(30 * MIB), cuda.malloc(5 * MIB)
    address = hole.address
    cuda.free(hole)
    assert cuda.malloc(4 * MIB).address == address


def test_streams_do_not_share_the_cache() -> None:
    cuda = allocator()
    cache(cuda, 30)
    assert cuda.malloc(30 * MIB, stream=7).stream == 7
    assert segments_mib(cuda) == [30, 30]


def test_free_waits_for_every_recorded_stream() -> None:
    cuda = allocator()
    block = cuda.malloc(30 * MIB)
    for stream in (0, 1, 2):
        cuda.record_stream(block, stream)
    cuda.free(block)
    cuda.complete_events(1)
    assert (cuda.allocated, largest_free_block(cuda)) == (0, 0)
    assert cuda.stats()["active_bytes.all.current"] == 30 * MIB
    cuda.complete_events(2)
    assert largest_free_block(cuda) == 30 * MIB


def test_limit_and_memory_fraction_cap_reserved() -> None:
    capped = allocator(1000)
    capped.limit = 100 * MIB
    for cuda in (capped, allocator(1000, "per_process_memory_fraction:0.1")):
        cuda.malloc(100 * MIB)
        with pytest.raises(OutOfMemory):
            cuda.malloc(1)


@pytest.mark.parametrize(("limit", "left"), [(None, [30, 32, 50]), (100 * MIB, [32, 50])])
def test_garbage_collection_needs_a_limit_and_takes_the_oldest(limit, left) -> None:
    cuda = allocator(None, "garbage_collection_threshold:0.5")
    cuda.limit = limit
    cache(cuda, 30)
    cache(cuda, 32)
    cuda.malloc(50 * MIB)
    assert (segments_mib(cuda), cuda.retries) == (left, 0)


def test_a_free_that_interrupts_an_allocation_happens_after_it() -> None:
    cuda = allocator()
    garbage = cuda.malloc(4 * MIB)
    cuda.on_segment = lambda *_: (cuda.free(garbage), cuda.empty_cache())
    cuda.malloc(30 * MIB)
    assert (cuda.allocated, cuda.peak_allocated) == (30 * MIB, 34 * MIB)
    assert largest_free_block(cuda) == 20 * MIB


def test_a_whole_model_can_be_collected_during_an_allocation() -> None:
    cuda = allocator()
    garbage = [cuda.malloc(512) for _ in range(3000)]
    cuda.on_segment = lambda *_: [cuda.free(block) for block in garbage]
    cuda.malloc(30 * MIB)
    assert cuda.allocated == 30 * MIB


def test_misuse_is_refused() -> None:
    cuda = allocator()
    block = cuda.malloc(1)
    cuda.free(block)
    with pytest.raises(ValueError, match="not allocated"):
        cuda.free(block)
    with pytest.raises(ValueError, match="0 bytes"):
        cuda.malloc(0)


def test_statistics() -> None:
    cuda = allocator()
    cache(cuda, 11)
    cuda.malloc(100)
    expected = {
        "allocated_bytes.all.peak": 12 * MIB,
        "allocated_bytes.small_pool.peak": 512,
        "allocated_bytes.large_pool.freed": 12 * MIB,
        "requested_bytes.all.allocated": 11 * MIB + 100,
        "allocation.all.peak": 1,
        "segment.all.current": 2,
        "inactive_split_bytes.all.current": 2 * MIB - 512,
        "num_device_alloc": 2,
        "max_split_size": -1,
    }
    assert {key: cuda.stats()[key] for key in expected} == expected
    cuda.empty_cache()
    cuda.reset_peaks()
    stats = cuda.stats()
    assert all(stats[key] == stats[key[:-4] + "current"] for key in stats if key.endswith("peak"))


def test_torch_can_summarise_the_statistics(monkeypatch: pytest.MonkeyPatch) -> None:
    import torch

    cuda = allocator()
    cuda.malloc(11 * MIB)
    monkeypatch.setattr(torch.cuda.memory, "memory_stats", lambda device=None: cuda.stats())
    lines = torch.cuda.memory_summary(0).splitlines()
    assert "12288 KiB" in next(line for line in lines if "Allocated memory" in line)
