"""How much of its time limit a run has used."""

import time

_wall, _cpu = time.perf_counter, time.process_time  # the real ones
PATIENCE = 3  # times the limit, for a run that waits or shares its core


class Budget:
    """It counts processor time, so that a busy machine gives the same answer, only later."""

    def __init__(self, limit: float, waits: bool = False) -> None:
        """`waits` says that other processes do the work."""
        self.limit = limit
        self._patience = 1 if waits else PATIENCE
        self._began: tuple[float, float] | None = None

    def start(self) -> None:
        self._began = self._began or (_cpu(), _wall())

    def seconds(self) -> float:
        if self._began is None:
            return 0.0
        worked, passed = _cpu() - self._began[0], _wall() - self._began[1]
        # OpenMP's idle threads spin, so on many cores the processor time runs far ahead.
        return max(min(worked, passed), passed / self._patience)
