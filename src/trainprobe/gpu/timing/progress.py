"""How far the host and the device have got, kept up while the program runs."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from trainprobe.gpu.timing.predict import Lanes
from trainprobe.gpu.timing.rates import has_rates
from trainprobe.records.activity import Operator
from trainprobe.records.gpu import Gpu

_QUEUE = 1024  # launches that CUDA lets the host get ahead by


class Progress:
    """Moments in predicted seconds. They stand still on a card whose rates are not known."""

    def __init__(self, operators: Sequence[Operator], gpu: Gpu) -> None:
        self.host = self.device = self._link = 0.0
        self.switches: Callable[[], Mapping[str, bool]] = dict  # of torch.backends, as they stand
        self._operators, self._gpu = operators, gpu
        self._models: dict[tuple[bool, ...], Lanes] = {}
        self._sequence: Sequence[int] = ()
        self._followed = self._launched = 0
        self._queue: deque[tuple[int, float]] = deque()  # when so many launches will be done

    def follow(self, sequence: Sequence[int]) -> None:
        """Take in the calls that have been added to `sequence` since it was last given."""
        if sequence is not self._sequence:
            self._sequence, self._followed = sequence, 0
        if self._followed < len(sequence) and (lanes := self._lanes()):
            lanes.host, lanes.device, lanes.link = self.host, self.device, self._link
            lanes.launched = self._launched
            lanes.advance(sequence[self._followed :])
            self.host, self.device, self._link = lanes.host, lanes.device, lanes.link
            self._followed, self._launched = len(sequence), lanes.launched
            self._queue.append((self._launched, self.device))
            while self._launched - self._queue[0][0] >= _QUEUE:
                self.host = max(self.host, self._queue.popleft()[1])

    def seconds(self, index: int) -> float:
        """That an operator which stands for skipped calls takes on an idle card."""
        return max(lanes.lag(index)) if (lanes := self._lanes()) else 0.0

    def wait(self) -> None:
        """The host waits for the device."""
        self.host = self.finish()

    def finish(self) -> float:
        return max(self.host, self.device, self._link)

    def _lanes(self) -> Lanes | None:
        switches = self.switches()
        key = tuple(switches.values())
        if key not in self._models and has_rates(self._gpu):
            self._models[key] = Lanes(self._operators, self._gpu, switches)
        return self._models.get(key)
