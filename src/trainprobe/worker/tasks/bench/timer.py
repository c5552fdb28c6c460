"""Timing in shuffled rounds, so that noise and drift fall on every contender alike."""

import math
import random
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from trainprobe.ties import FEWEST_ROUNDS

Clock = Callable[[], float]
Turn = Callable[[], float | None]  # one block's seconds per call; None drops out

_ROUNDS = 50  # that blocks are sized for
_LONGEST_BLOCK = 0.1  # seconds; longer ones would only mean fewer rounds
_SHORTEST_BLOCK = 0.002
_REWARM_BELOW = 0.25  # a slower call hardly notices what its rivals left in the caches
_TICK = 1e-9


class Stopwatch:
    """Times one function in blocks, each of about the same length.

    `clock` must wait for the device before it reads the time.
    """

    def __init__(self, call: Callable[[], Any], clock: Clock, seconds: float) -> None:
        self._call = call
        self._timer = timeit.Timer(call, timer=clock)  # which keeps the garbage collector out
        self._block = min(max(seconds / _ROUNDS, _SHORTEST_BLOCK), _LONGEST_BLOCK)
        self._best = math.inf

    def first(self) -> float:
        """The call that compiles, autotunes and allocates."""
        return self._timer.timeit(1)

    def warm_up(self) -> None:
        count = 1
        while self._time(count) * count < self._block / 2:
            count *= 4

    def block(self) -> float:
        """Seconds per call. Sized by the best time so far, equal contenders get equal blocks."""
        if self._best < _REWARM_BELOW:
            self._call()
        return self._time(max(round(self._block / self._best), 1))

    def _time(self, count: int) -> float:
        seconds = max(self._timer.timeit(count) / count, _TICK)
        self._best = min(self._best, seconds)
        return seconds


def interleave(
    turns: Sequence[Turn],
    seconds: float,
    limit: float = math.inf,
    clock: Clock = time.perf_counter,
    chance: random.Random | None = None,
) -> list[list[float]]:
    """Each turn's times, round by round; none for one that dropped out.

    It spends `seconds` on each turn, or what FEWEST_ROUNDS take, but starts no round that would
    end past `limit` seconds in all.
    """
    shuffle = (chance or random.Random()).shuffle
    times: list[list[float]] = [[] for _ in turns]
    active, start, rounds = list(range(len(turns))), clock(), 0
    while active:
        shuffle(active)
        for index in list(active):
            if (taken := turns[index]()) is None:
                active.remove(index)
                times[index].clear()
            else:
                times[index].append(taken)
        rounds, elapsed = rounds + 1, clock() - start
        enough = rounds >= FEWEST_ROUNDS and elapsed >= seconds * len(active)
        if enough or elapsed + elapsed / rounds > limit:
            break
    return times
