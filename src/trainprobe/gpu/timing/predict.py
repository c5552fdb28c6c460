"""The host launches operators while the device runs earlier ones. Whichever lags sets the time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainprobe.gpu.timing.collectives import LAUNCH_SECONDS, collective_seconds
from trainprobe.gpu.timing.costs import Cost, Costs
from trainprobe.gpu.timing.probes import measured_scales
from trainprobe.gpu.timing.rates import fitted_constants, has_rates
from trainprobe.records.activity import Operator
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
        self._host = self._device = self._link = 0.0

    def repeat(self, sequence: Sequence[int]) -> Prediction:
        """The second of two passes, which begins with the backlog that a loop would have."""
        self._host = self._device = self._link = 0.0
        self.run(sequence)
        return self.run(sequence)

    def run(self, sequence: Sequence[int]) -> Prediction:
        """How much later everything is finished, for having `sequence` added."""
        counts = Counter(sequence)
        for index in counts.keys() - self._costs.keys():
            self._costs[index] = self._cost(self._operators[index])
        before = self._finish()
        self._advance(self._costs[index] for index in sequence)
        return self._summary(self._finish() - before, counts)

    def _cost(self, call: Operator) -> Cost:
        if call.name == COLLECTIVE:
            seconds, waits = collective_seconds(call, self._gpu), not call.arguments["overlaps"]
            return Cost("communication", seconds, LAUNCH_SECONDS, waits=waits)
        return self._model.of(call)

    def _advance(self, costs: Iterable[Cost]) -> None:
        host, device, link = self._host, self._device, self._link
        for each in costs:
            host += each.host
            if each.kind == "communication":  # on its own stream, once its input is ready
                link = max(host, device, link) + each.device
                device = link if each.waits else device
            else:
                device = max(host, device) + each.device
                host = device if each.waits else host
        self._host, self._device, self._link = host, device, link

    def _finish(self) -> float:
        return max(self._host, self._device, self._link)

    def _summary(self, seconds: float, counts: Mapping[int, int]) -> Prediction:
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
