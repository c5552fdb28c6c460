"""The virtual GPU, as a device."""

from collections.abc import Callable, Iterable, Mapping

import torch

from trainprobe.gpu.compiler.regions import compiled_calls
from trainprobe.gpu.device import distributed, limits, replicas, several
from trainprobe.gpu.device.card import card
from trainprobe.gpu.device.ledger import Ledger
from trainprobe.gpu.device.switches import backend_switches
from trainprobe.gpu.device.tensors import buffer_of, is_virtual
from trainprobe.records.activity import Activity, Allocation, Reading, Role
from trainprobe.records.machine import CardUse
from trainprobe.records.site import Site
from trainprobe.records.world import World
from trainprobe.worker.devices.base import Device, Where, stored_parts
from trainprobe.worker.devices.hollow import Hollow
from trainprobe.worker.devices.predicted_clock import PredictedClock

_RECENT = 10_000  # allocations
_NO_CENSUS: Mapping[str, int] = {}  # each allocation has its role


class Simulated(Device):
    is_simulated = True

    def __init__(self, world: World | None = None, watched: int = 0) -> None:
        super().__init__()
        self.kind = card.kind
        self.clock: PredictedClock = PredictedClock()
        card.clock.switches = backend_switches
        self._ledger, self._hollow = card.ledgers[watched], Hollow()
        if card.is_several:
            several.install()
            replicas.install()
        if world is not None:
            distributed.join(world)

    def attach(self, where: Where, on_failure: Callable[[int], None]) -> None:
        for ledger in card.ledgers:
            ledger.where, ledger.on_failure = where, on_failure

    def synchronize(self) -> None:
        pass  # the program's own waits decide when blocks on other streams are freed

    def read(self) -> Reading:
        return self._ledger.read()

    def hollow_bytes(self) -> int:
        return self._hollow.live

    def hollow_peak(self) -> int:
        return self._hollow.peak

    def operators(self) -> int:
        return card.calls()

    def take_calls(self) -> list[int]:
        return card.take_calls()

    def live_by_site(self) -> Mapping[Site | None, int]:
        return self._ledger.by_site

    def census(self) -> Mapping[str, int]:
        return _NO_CENSUS

    def held(self) -> int:
        return self._ledger.held + self._ledger.owed

    def forget(self, keep: Callable[[Allocation], bool]) -> None:
        self._ledger.allocations = list(filter(keep, self._ledger.allocations))

    def is_rebuilt(self, site: Site | None) -> bool:
        recent = (each for each in self._ledger.allocations[-_RECENT:] if each.site == site)
        most = self._ledger.by_site.get(site, 0) / 2
        return any(each.died is None and each.requested > most for each in recent)

    def recorded(self) -> int:
        return len(self._ledger.allocations)

    def tag(self, tensors: Iterable[torch.Tensor], role: Role) -> None:
        for tensor in stored_parts(tensors):
            if is_virtual(tensor) and (held := buffer_of(tensor).held):
                held[1].role = role

    def describe(self, activity: Activity) -> list[str]:
        activity.device, activity.capacity = card.gpu.title, self._ledger.total
        activity.allocations, activity.segments = self._ledger.allocations, self._ledger.segments
        activity.emptied = self._ledger.emptied
        activity.allocator_settings = dict(vars(self._ledger.allocator.config))
        activity.final_segments = self._ledger.allocator.segments()
        activity.operators = card.operators
        activity.backend = backend_switches()
        activity.guesses, activity.estimated_bytes = list(card.guesses), card.estimated_bytes
        activity.has_read_guesses = card.has_given_guesses or bool(card.guesses)
        activity.warnings += [*card.warnings, *limits.card_warnings()]
        activity.cards = [_use(ledger) for ledger in card.ledgers if card.is_several]
        activity.compiled_calls, activity.uncompiled = compiled_calls(), list(card.doubts)
        activity.broadcasts = card.broadcasts
        if card.world.size > 1 and activity.backwards and not card.has_joined:
            activity.warnings.append(
                "The program never joined a process group, so each rank would train on its own."
            )
        ignored = self._ledger.allocator.config.unmodelled
        return [
            *card.assumptions,
            *(f"The allocator option {option} is not simulated." for option in ignored),
        ]

    def objection(self, error: BaseException | None) -> str:
        reason = limits.obstacle(error)
        return reason and f"It cannot be simulated: {reason}. Measure it on a GPU with --device."


def _use(ledger: Ledger) -> CardUse:
    """Right for the cards that are not watched, whose peaks no earlier reading has reset."""
    peaks = ledger.read()
    on_device = peaks.peak_reserved + peaks.outside * ledger.configured
    return CardUse(ledger.index, peaks.peak_allocated, on_device, ledger.is_replica)
