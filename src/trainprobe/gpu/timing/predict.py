"""The host launches operators while the device runs earlier ones. Whichever lags sets the time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainprobe.gpu.timing.collectives import LAUNCH_SECONDS, collective_seconds
from trainprobe.gpu.timing.costs import Cost, Costs
from trainprobe.gpu.timing.probes import measured_scales
from trainprobe.gpu.timing.rates import fitted_constants, has_rates
from trainprobe.records.activity import SKIPPED, Operator
from trainprobe.records.gpu import Gpu
from trainprobe.records.results import Bound
from trainprobe.records.world import COLLECTIVE

# Factors of doubt, by judgement, for what the measurements hardly cover.
_HOST_SPREAD = 1.7  # the speed of the CPU beside the card
_UNMEASURED_SPREAD = 2.0
_UNMEASURED = (
    "recurrent", "sorting", "indexing", "transfer", "communication", "other",
    "wide grouped convolution",
)  # fmt: skip


class Lag(NamedTuple):
    """How a stretch of calls moves the host and the device on, wherever each stood before.

    Every call adds to a moment or takes the later of two, so four numbers say it exactly.
    """

    host_after_host: float
    device_after_host: float
    host_after_device: float
    device_after_device: float


@dataclass(frozen=True)
class Prediction:
    seconds: float
    low: float
    high: float
    bound: Bound
    flops: float
    kinds: dict[str, float]  # seconds of the device's work by kind of operator, costliest first
    host_seconds: float  # spent launching, whether or not the device had to wait for it

    def times(self, factor: float) -> "Prediction":
        return replace(
            self,
            seconds=self.seconds * factor,
            low=self.low * factor,
            high=self.high * factor,
            flops=self.flops * factor,
            kinds={kind: seconds * factor for kind, seconds in self.kinds.items()},
            host_seconds=self.host_seconds * factor,
        )


def predict(
    operators: Sequence[Operator], sequence: Sequence[int], gpu: Gpu, backend: Mapping[str, bool]
) -> Prediction | None:
    """One pass of `sequence` among many in a loop. None if the card's rates are not known."""
    return Lanes(operators, gpu, backend).repeat(sequence) if has_rates(gpu) else None


class Lanes:
    """The moments at which the host, the device and the link between GPUs next fall idle."""

    def __init__(
        self,
        operators: Sequence[Operator],
        gpu: Gpu,
        backend: Mapping[str, bool],
        constants: Mapping[str, float] | None = None,
    ) -> None:
        constants = constants or fitted_constants()
        self._operators, self._gpu, self._spread = operators, gpu, constants["range.device"]
        self._model = Costs(gpu, backend, constants, measured_scales(gpu))
        self._costs: dict[int, Cost] = {}
        self.launched = 0
        self._lags: dict[int, Lag] = {}
        self.host = self.device = self.link = 0.0

    def repeat(self, sequence: Sequence[int]) -> Prediction:
        """The second of two passes, which begins with the backlog that a loop would have."""
        self.host = self.device = self.link = 0.0
        self.run(sequence)
        return self.run(sequence)

    def run(self, sequence: Sequence[int]) -> Prediction:
        """How much later everything is finished, for having `sequence` added."""
        before = self.finish()
        self.advance(sequence)
        return self._summary(self.finish() - before, self._counts(sequence))

    def lag(self, index: int) -> Lag:
        """Of an operator that stands for skipped calls."""
        if index not in self._lags:
            skipped, before = self._operators[index].arguments, (self.host, self.device, self.link)
            ends = []
            for start in ((0.0, -math.inf, -math.inf), (-math.inf, 0.0, 0.0)):
                self.host, self.device, self.link = start
                self.advance(skipped["calls"])
                ends += [self.host, max(self.device, self.link)]
            self.host, self.device, self.link = before
            self._lags[index] = Lag(*(end * skipped["share"] for end in ends))
        return self._lags[index]

    def _counts(self, sequence: Iterable[int]) -> dict[int, float]:
        counts: dict[int, float] = {}
        for index, times in Counter(sequence).items():
            call = self._operators[index]
            is_skipped = call.name == SKIPPED
            share = call.arguments["share"] if is_skipped else 1
            for inner, n in (
                self._counts(call.arguments["calls"]) if is_skipped else {index: 1}
            ).items():
                counts[inner] = counts.get(inner, 0) + times * share * n
        return counts

    def _cost(self, call: Operator) -> Cost:
        if call.name == COLLECTIVE:
            seconds, waits = collective_seconds(call, self._gpu), not call.arguments["overlaps"]
            return Cost("communication", seconds, LAUNCH_SECONDS, waits=waits)
        return self._model.of(call)

    def advance(self, sequence: Iterable[int]) -> None:
        host, device, link = self.host, self.device, self.link
        for index in sequence:
            self.launched += 1
            if (each := self._costs.get(index)) is None:
                if self._operators[index].name == SKIPPED:
                    a, b, c, d = self.lag(index)
                    self.launched += len(self._operators[index].arguments["calls"]) - 1
                    host, device = max(host + a, device + c), max(host + b, device + d)
                    continue
                each = self._costs[index] = self._cost(self._operators[index])
            host += each.host
            if each.kind == "communication":  # on its own stream, once its input is ready
                link = max(host, device, link) + each.device
                device = link if each.waits else device
            else:
                device = max(host, device) + each.device
                host = device if each.waits else host
        self.host, self.device, self.link = host, device, link

    def finish(self) -> float:
        return max(self.host, self.device, self.link)

    def _summary(self, seconds: float, counts: Mapping[int, float]) -> Prediction:
        kinds: dict[str, float] = {}
        flops = arithmetic = host = 0.0
        for index, count in counts.items():
            each = self._costs[index]
            kinds[each.kind] = kinds.get(each.kind, 0.0) + count * each.device
            flops += count * each.flops
            arithmetic += count * each.arithmetic
            host += count * each.host
        busy = sum(kinds.values()) - kinds.get("communication", 0.0)
        bound: Bound = "compute" if 2 * arithmetic > busy else "memory"
        bound = "launch" if host > busy else bound
        costliest = dict(sorted(kinds.items(), key=lambda item: -item[1]))
        low, high = (seconds * self._stretch(kinds, host, power) for power in (-1, 1))
        return Prediction(seconds, low, high, bound, flops, costliest, host)

    def _stretch(self, kinds: Mapping[str, float], host: float, power: int) -> float:
        """The change in time if both host and device are at the fast (-1) or slow (1) end."""
        device = sum(
            seconds * (_UNMEASURED_SPREAD if kind in _UNMEASURED else self._spread) ** power
            for kind, seconds in kinds.items()
        )
        longest = max(sum(kinds.values()), host)
        return max(device, host * _HOST_SPREAD**power) / longest if longest else 1.0
