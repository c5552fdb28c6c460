"""The allocator's state in the shapes of torch.cuda.memory_stats() and memory_snapshot().

Every current value is exact. To keep allocation fast, the peaks and totals of `inactive_split`
cover only the moments at which statistics were read, and the peaks of `active` leave out
earlier frees that waited for another stream.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from trainprobe.gpu.allocator.blocks import ALLOCATED, FREE, PENDING, UNMAPPED, Block, Pool
from trainprobe.gpu.allocator.counters import Counter, Usage

_SCOPES = {"all": (True, False), "small_pool": (True,), "large_pool": (False,)}  # by Pool.small
_STATES = {FREE: "inactive", ALLOCATED: "active_allocated", PENDING: "active_pending_free"}


def exact_counters(usage: Mapping[str, Usage], peaks: Mapping[str, int]) -> dict[str, Counter]:
    """The counters kept per pool, and their sums, whose `peaks` cannot be added up."""
    counters: dict[str, Counter] = {}
    for scope, use in usage.items():
        counters |= {
            f"allocation.{scope}": Counter(use.count, use.peak_count, use.total_count),
            f"allocated_bytes.{scope}": Counter(use.size, use.peak_size, use.total_size),
            f"requested_bytes.{scope}": Counter(
                use.requested, use.peak_requested, use.total_requested
            ),
            f"segment.{scope}": use.segments,
            f"reserved_bytes.{scope}": use.reserved,
        }
    for name, peak in peaks.items():
        small, large = counters[f"{name}.small_pool"], counters[f"{name}.large_pool"]
        current, total = small.current + large.current, small.total + large.total
        counters[f"{name}.all"] = Counter(current, peak, total)
    return counters


def active_counters(exact: Mapping[str, Counter], pending: list[Block]) -> dict[str, Counter]:
    """What is allocated, plus what was freed and still waits for another stream."""
    counters = {}
    for scope, kinds in _SCOPES.items():
        sizes = [block.size for block in pending if block.pool.small in kinds]
        for name, base, waiting in (
            ("active", exact[f"allocation.{scope}"], len(sizes)),
            ("active_bytes", exact[f"allocated_bytes.{scope}"], sum(sizes)),
        ):
            current = base.current + waiting
            counters[f"{name}.{scope}"] = Counter(current, max(current, base.peak), base.total)
    return counters


def sample_split_blocks(pools: list[Pool], counters: dict[str, Counter]) -> dict[str, Counter]:
    """Bring `counters` up to date with the free blocks that a neighbour pins to their segment."""
    for scope, kinds in _SCOPES.items():
        sizes = [
            size
            for pool in pools
            if pool.small in kinds
            for size, _, block in pool.free
            if not block.expandable and not block.is_whole_segment
        ]
        for name, level in (("inactive_split", len(sizes)), ("inactive_split_bytes", sum(sizes))):
            counter = counters.setdefault(f"{name}.{scope}", Counter())
            counter.change(level - counter.current)
    return counters


def flatten(counters: Mapping[str, Counter], **plain: int) -> dict[str, int]:
    for name, counter in counters.items():
        plain[f"{name}.current"] = counter.current
        plain[f"{name}.peak"] = counter.peak
        plain[f"{name}.allocated"] = counter.total
        plain[f"{name}.freed"] = counter.total - counter.current
    return dict(sorted(plain.items()))


def snapshot(pools: list[Pool]) -> list[dict[str, Any]]:
    """One entry per segment, and per mapped stretch of an expandable one, by address."""
    segments = [
        _describe(list(blocks))
        for pool in pools
        for first in pool.segments.values()
        for unmapped, blocks in groupby(first.onwards(), lambda block: block.state == UNMAPPED)
        if not unmapped
    ]
    return sorted(segments, key=lambda segment: segment["address"])


def _describe(blocks: list[Block]) -> dict[str, Any]:
    first = blocks[0]
    active = [block for block in blocks if block.state != FREE]
    return {
        "device": 0,
        "address": first.address,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": sum(block.size for block in active if block.state == ALLOCATED),
        "active_size": sum(block.size for block in active),
        "requested_size": sum(block.requested for block in active),
        "stream": first.stream,
        "segment_type": "small" if first.pool.small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": first.expandable,
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": 0 if block.state == FREE else block.requested,
                "state": _STATES[block.state],
                "frames": [],
            }
            for block in blocks
        ],
    }
