"""The recordings of one callable, and when each may stand in for a call."""

from dataclasses import dataclass, field
from typing import Any

from trainprobe.gpu.device.card import card
from trainprobe.gpu.replay.memo import Memo, Tensors, would_read_the_same
from trainprobe.worker.pace.replay import smaller

_FIRST_CHECK = 8  # skips, after which a call is run in full again; then four times as many
_SKIPS_FOR_EACH_OPERATOR = 8  # at the most, which keeps those checks a small share of the time
_VARIANTS = 4  # of one signature, by the values that it read
_SIZES = 1024
_FAMILIES = 64
_SEGMENT = 2 << 20


@dataclass(eq=False)
class Entry:
    memo: Memo
    needed: int  # further calls that must agree before it is trusted
    skips: int = 0  # since it last ran in full
    until_check: int = _FIRST_CHECK
    is_derived: bool = False


@dataclass
class Family:
    """Calls that differ only in the sizes of their tensors."""

    entries: dict[Any, list[Entry]] = field(default_factory=dict)
    peak: int = 0  # the highest that any of them has been seen to go
    reserved: int = 0

    def find(self, sizes: Any, inputs: Tensors, own: Tensors) -> Entry | None:
        if sizes not in self.entries and len(self.entries) < _SIZES:
            recorded = {k: e[-1].memo for k, e in self.entries.items() if not e[-1].is_derived}
            if memo := smaller.derive(recorded, sizes):
                self.entries[sizes] = [Entry(memo, 0, until_check=1 << 30, is_derived=True)]
        variants = reversed(self.entries.get(sizes, ()))
        return next((e for e in variants if would_read_the_same(e.memo, inputs, own)), None)

    def allows(self, entry: Entry) -> bool:
        """Whether to skip. More memory held makes it a new call."""
        memo, ledger = entry.memo, card.ledger
        if entry.needed or entry.skips >= entry.until_check:
            return False
        if memo.backward is not None and not memo.backward.can_skip:
            return False
        leeway = ledger.leeway()
        level = ledger.held + ledger.owed + memo.work.rise * memo.memory
        is_roomy = ledger.allocator.reserved <= self.reserved + leeway + _SEGMENT
        return is_roomy and level <= self.peak + leeway

    def add(self, sizes: Any, memo: Memo, before: Entry | None, evidence: int) -> bool:
        """Whether it agrees with the entry that it replaces, if there is one."""
        self.peak = max(self.peak, memo.work.level + memo.work.rise)
        self.reserved = max(self.reserved, card.ledger.allocator.reserved)
        entry = Entry(memo, evidence)
        agrees = before is None or before.is_derived or before.memo.agrees_with(memo)
        if before is not None and agrees and not before.is_derived:
            entry.needed, entry.until_check = max(before.needed - 1, 0), before.until_check
            if before.skips >= before.until_check:
                most = _SKIPS_FOR_EACH_OPERATOR * (
                    len(memo.work.calls) + 2 * len(memo.written) + 32
                )
                entry.until_check = min(4 * before.until_check, most)
        others = [each for each in self.entries.pop(sizes, []) if each is not before]
        self.entries[sizes] = [*others[1 - _VARIANTS :], entry]
        if len(self.entries) > _SIZES:
            del self.entries[next(iter(self.entries))]
        return agrees


class Table(dict[Any, Family]):
    def __missing__(self, form: Any) -> Family:
        if len(self) >= _FAMILIES:
            del self[next(iter(self))]
        self[form] = Family()
        return self[form]
