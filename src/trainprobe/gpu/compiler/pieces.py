"""Cuts a long trace where its blocks repeat, so that Inductor is asked about them only once.

Nothing is fused or recomputed across a cut. So a piece holds several blocks, and the cuts go
where the fewest bytes are alive.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainprobe.gpu.compiler.traces import Call, Input, Slot, Trace, read_by
from trainprobe.gpu.device import backend
from trainprobe.gpu.nested import each

LONG = 300  # calls, below which a trace is analysed whole
_SHORTEST_BLOCK = 4
_BLOCKS_IN_A_PIECE = (2, 3)


class Piece(NamedTuple):
    calls: list[Call]
    reads: list[int]  # slots of the whole trace
    gives: list[int]

    def trace(self, known: Mapping[int, Input]) -> Trace:
        """Numbered afresh, so that pieces which do the same are equal."""
        slots = {slot: -n for n, slot in enumerate(self.reads, 1)}
        checkpoints, calls = {0: 0}, []
        for call in self.calls:
            first = len(slots) - len(self.reads)
            args, kwargs = each(Slot, lambda s: Slot(slots[s.number]), (call.args, call.kwargs))
            number = checkpoints.setdefault(call.checkpoint, len(checkpoints))
            calls.append(call._replace(args=args, kwargs=kwargs, first=first, checkpoint=number))
            slots.update(zip(call.slots, itertools.count(first)))
        inputs = tuple(known[slot] for slot in self.reads)
        return Trace(inputs, tuple(calls), tuple(slots[slot] for slot in self.gives))


def whole(trace: Trace) -> list[Piece]:
    return [Piece([*trace.calls], [-n - 1 for n in range(len(trace.inputs))], [*trace.outputs])]


def split(trace: Trace, by_block: bool) -> list[Piece]:
    """`by_block` is for DDP, under which Dynamo too cuts the graph, about once for each block."""
    calls = trace.calls
    if (len(calls) < LONG and not by_block) or any(given.is_copied for given in trace.inputs):
        return whole(trace)
    makers = {slot: n for n, call in enumerate(calls) for slot in call.slots}
    roots = _roots(calls)
    kinds: dict[Any, int] = {}
    marks = [kinds.setdefault((c.operator, c.results, c.grad), len(kinds)) for c in calls]
    alive = _alive(trace, makers, roots)
    inner = _gaps(trace, roots) or _cuts(marks, alive, 0, len(calls), by_block)
    cuts = sorted({0, *inner, len(calls)})
    found: list[Piece] = []
    wanted = set(trace.outputs)
    for start, end in reversed(list(itertools.pairwise(cuts))):
        own = calls[start:end]
        changed = (roots.get(slot, slot) for c in own if _changes(c) for slot in read_by([c])[:1])
        if any(slot >= 0 and makers[slot] < start for slot in changed):
            return whole(trace)
        chosen = [calls[n] for n in sorted(_views(own, calls, makers, start))] + list(own)
        made = {slot for call in chosen for slot in call.slots}
        reads = [slot for slot in read_by(chosen) if slot not in made]
        found.append(Piece(chosen, reads, [s for c in own for s in c.slots if s in wanted]))
        wanted.update(reads)
    return [piece for piece in reversed(found) if piece.gives or any(map(_changes, piece.calls))]


def is_view(call: Call) -> bool:
    operator: Any = backend.find(call.operator)
    return operator.is_view


def _changes(call: Call) -> bool:
    operator: Any = backend.find(call.operator)
    return operator._schema.is_mutable


def _roots(calls: tuple[Call, ...]) -> dict[int, int]:
    """For each view, the slot whose memory it shows."""
    roots: dict[int, int] = {}
    for call in filter(is_view, calls):
        source = read_by([call])[0]
        roots.update(dict.fromkeys(call.slots, roots.get(source, source)))
    return roots


def _views(own: Any, calls: Any, makers: dict[int, int], start: int) -> set[int]:
    """The earlier views that a piece uses. It makes them again from their base."""
    found, pending = set(), read_by(own)
    while pending:
        maker = makers.get(pending.pop(), start)
        if maker < start and maker not in found and is_view(calls[maker]):
            found.add(maker)
            pending += read_by([calls[maker]])
    return found


def _alive(trace: Trace, makers: dict[int, int], roots: dict[int, int]) -> list[int]:
    """The bytes that would cross a cut before each call."""
    last = {roots.get(s, s): n for n, call in enumerate(trace.calls) for s in read_by([call])}
    changes = [0] * (len(trace.calls) + 1)
    for slot, end in last.items():
        if slot >= 0:
            maker = trace.calls[makers[slot]]
            size = maker.results[slot - maker.first].nbytes
            changes[makers[slot] + 1] += size
            changes[end + 1] -= size
    for n, (before, after) in enumerate(itertools.pairwise(trace.calls), 1):
        if before.checkpoint and before.checkpoint == after.checkpoint:
            changes[n] += 1 << 60
            changes[n + 1] -= 1 << 60
    return list(itertools.accumulate(changes))


def _gaps(trace: Trace, roots: dict[int, int]) -> list[int]:
    """Where updates in place have nothing in common, as an optimizer's for each of its weights."""
    calls = trace.calls
    if trace.outputs or any(call.grad for call in calls):
        return []
    written = {slot for call in calls if _changes(call) for slot in read_by([call])[:1]}
    numbers = {-n for n, given in enumerate(trace.inputs, 1) if not given.form.shape} - written
    uses = [{roots.get(s, s) for s in (*read_by([c]), *c.slots)} - numbers for c in calls]
    last = {slot: n for n, slots in enumerate(uses) for slot in slots}
    reaches = itertools.accumulate((max(map(last.__getitem__, u), default=0) for u in uses), max)
    return [n + 1 for n, reach in enumerate(reaches) if reach <= n]


def _cuts(marks: list[int], alive: list[int], low: int, high: int, by_block: bool) -> Iterator[int]:
    start, end, period = _longest_repeat(marks, low, high)
    if end - start < period * (2 if by_block else 2 * _BLOCKS_IN_A_PIECE[0] + 1):
        return
    places = range(start, start + period)
    first = min(
        places, key=lambda n: (alive[n + period], (end - n) % period > (end - start) % period)
    )
    count = (end - first) // period
    size = 1 if by_block else min(_BLOCKS_IN_A_PIECE, key=lambda size: size + count % size)
    yield from _cuts(marks, alive, low, start, by_block)
    yield from range(first, first + count * period + 1, size * period)
    yield from _cuts(marks, alive, end, high, by_block)


def _longest_repeat(marks: list[int], low: int, high: int) -> tuple[int, int, int]:
    """The start, end and period of the stretch in which most calls repeat earlier ones."""
    seen: dict[int, int] = {}
    periods = set()
    for n in range(low, high):
        periods.add(n - seen.get(marks[n], n))
        seen[marks[n]] = n
    best, most = (low, low, 1), 0
    for period in sorted(p for p in periods if p >= _SHORTEST_BLOCK):
        run = 0
        for n in range(low + period, high):
            run = run + 1 if marks[n] == marks[n - period] else 0
            if run > most:
                best, most = (n + 1 - run - period, n + 1, period), run
    return best
