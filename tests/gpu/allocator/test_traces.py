"""Replay event traces of the real allocator, and require the same segments and addresses."""

import gzip
import json
from pathlib import Path

import pytest

from trainprobe.gpu.allocator.blocks import ALLOCATED, Block
from trainprobe.gpu.allocator.caching import CachingAllocator
from trainprobe.gpu.allocator.config import MIB, AllocatorConfig

FOLDER = Path(__file__).resolve().parents[4] / "shared" / "measurements" / "traces"
TRACES = sorted(FOLDER.glob("*.json.gz"))


def unrecorded_size(trace: dict, address: int, requested: int) -> int:
    """The size of a block that predates the trace, of which only the request is known.

    A large block may hold up to 1 MiB more, which shows in where its next neighbour starts.
    """
    size = AllocatorConfig().rounded(requested)
    if size <= MIB or (address + size) % MIB == 0:  # searching for these too is slow
        return size
    for kind, other, _, _ in trace["events"]:
        if other == address:
            break
        if kind == "alloc" and size <= other - address <= size + MIB:
            return other - address
    return size


class Replay(CachingAllocator):
    """An allocator whose driver hands out the recorded addresses."""

    def __init__(self, trace: dict) -> None:
        super().__init__(None)
        self.live: dict[int, Block] = {}
        self.recorded = [(address, size) for address, size, _ in trace["initial_segments"]]
        for _, size, stream in trace["initial_segments"]:
            small = size == 2 * MIB
            pool = (self._small if small else self._large).get(stream)
            self._add_segment(pool or self._add_pool(stream, small), size)
        # From the top down, so that each block sees how much room it had up to the next.
        for address, requested, size in sorted(trace["initial_live"], reverse=True):
            self.occupy(address, size or unrecorded_size(trace, address, requested))
        self.recorded = [
            (a, size) for kind, a, size, _ in trace["events"] if kind == "segment_alloc"
        ]

    def place(self, size: int) -> int:
        address, recorded_size = self.recorded.pop(0)
        assert size == recorded_size
        return address

    def occupy(self, address: int, size: int) -> None:
        """Put a block that predates the trace where it was."""
        [block] = [
            block
            for pool in self._pools()
            for length, start, block in pool.free
            if start <= address < start + length
        ]
        pool, edges = block.pool, []
        pool.remove(block)
        if address > block.address:
            edges.append(block)
            block = block.split(address - block.address)
        # Where only the request was recorded, a remainder too small to split off belongs to it.
        if block.size - size > (0 if pool.small else MIB):
            edges.append(block.split(size))
        block.state, block.requested = ALLOCATED, size
        for edge in edges:
            pool.add(edge)
        self._count_allocation(block)
        self.live[address] = block


@pytest.mark.skipif(not TRACES, reason="needs the allocator traces in ../shared/measurements")
@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.name.split(".")[0])
def test_reproduces_real_trace(path: Path) -> None:
    trace = json.loads(gzip.decompress(path.read_bytes()))
    allocator = Replay(trace)
    misplaced = 0
    for kind, address, size, stream in trace["events"]:
        if kind == "alloc":
            allocator.live[address] = block = allocator.malloc(size, stream)
            misplaced += block.address != address
        elif kind == "free_requested":
            allocator.free(allocator.live.pop(address))

    assert not allocator.recorded
    assert [(s["address"], s["total_size"], s["segment_type"]) for s in allocator.segments()] == [
        (s["address"], s["size"], s["pool"]) for s in trace["final_segments"]
    ]
    assert misplaced == 0
    assert [
        (block["address"], block["size"], block["state"] != "inactive")
        for segment in allocator.segments()
        for block in segment["blocks"]
    ] == [
        (address, size, live)
        for segment in trace["final_segments"]
        for address, size, _, live in segment["blocks"]
    ]
