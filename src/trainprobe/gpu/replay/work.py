"""The device's work between two moments."""

from dataclasses import dataclass, field
from functools import cached_property

from trainprobe.gpu.device.card import card
from trainprobe.records.activity import SKIPPED, Allocation


@dataclass
class Work:
    calls: tuple[int, ...]  # indexes into card.operators
    level: int  # bytes held when it began
    rise: int  # the most that it held beyond them
    _indexes: dict[float, int] = field(default_factory=dict)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(card.operators[index].name for index in self.calls)

    def index(self, share: float = 1.0) -> int:
        """Of the one operator that stands for all of it, or for that share of its time."""
        if share not in self._indexes:
            self._indexes[share] = card.index_of(SKIPPED, calls=self.calls, share=share)
        return self._indexes[share]

    def skip(self, memory: float = 1.0, time: float = 1.0) -> None:
        """Account for it, or for these shares of it. Raises if it would not fit."""
        card.ledger.claim(int(self.rise * memory))
        card.sequence.append(self.index(time))


class Meter:
    """Measures from its making until `stop`."""

    def __init__(self) -> None:
        ledger = card.ledger
        self.tick = ledger.tick
        self._sequence, self._first = card.sequence, len(card.sequence)
        self._allocations, self._born = ledger.allocations, len(ledger.allocations)
        self._level = ledger.high = ledger.held + ledger.owed

    @property
    def is_whole(self) -> bool:
        """False if the run entered another phase meanwhile, as by saving or a backward pass."""
        return self._sequence is card.sequence

    def stop(self) -> Work:
        calls = tuple(self._sequence[self._first :])
        return Work(calls, self._level, card.ledger.high - self._level)

    def survivors(self) -> list[Allocation]:
        born = self._allocations[self._born :]
        return [each for each in born if each.died is None and each.role != "workspace"]
