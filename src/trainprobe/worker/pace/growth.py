"""Memory that rises along a loop, and what skipped iterations would have added to it."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from trainprobe.records.site import Site

Live = Mapping[Site | None, int]  # bytes by the line that allocated them

_SAMPLES = 64
_FEWEST = 4
_SEEN = 8  # times, which is more than programs keep of their best checkpoints


class Sample(NamedTuple):
    at: int  # iterations of the pass
    live: Live
    peak: int  # since the sample before


@dataclass
class Rates:
    """Bytes gained in an iteration."""

    by_site: dict[Site | None, float]
    of_peak: float
    every_lap: set[Site | None]  # the others gain only now and then

    @property
    def total(self) -> float:
        return sum(self.by_site.values())


class Series:
    """Evenly spread samples of one pass, however long it is."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.first: list[Sample] = []  # of consecutive iterations
        self.peak = 0
        self._stride = 1
        self._laps = 0

    @property
    def is_due(self) -> bool:
        self._laps += 1
        return self._laps % self._stride == 0

    @property
    def recent_peak(self) -> int:
        return max([self.peak, *(sample.peak for sample in self.samples[-2:])])

    def add(self, at: int, live: Live) -> None:
        self.samples.append(Sample(at, live, self.peak))
        self.peak = 0
        if len(self.first) < _FEWEST:
            self.first.append(self.samples[-1])
        if len(self.samples) == _SAMPLES:
            pairs = zip(self.samples[::2], self.samples[1::2], strict=True)
            self.samples = [b._replace(peak=max(a.peak, b.peak)) for a, b in pairs]
            self._stride *= 2

    def rates(self) -> Rates | None:
        """None if it is too short to tell. What is released now and then, or levels off, is 0."""
        samples = self.samples[1:] if len(self.samples) > _FEWEST else self.samples
        if len(samples) < _FEWEST:
            return None
        middle, last = samples[len(samples) // 2 - 1], samples[-1]
        by_site = {
            site: (size - middle.live.get(site, 0)) / (last.at - middle.at)
            for site, size in last.live.items()
            if size > middle.live.get(site, 0) and _rises([s.live.get(site, 0) for s in samples])
        }
        peaks = [sample.peak for sample in samples]
        of_peak = (last.peak - middle.peak) / (last.at - middle.at) if _rises(peaks) else 0
        steady = {site for site in by_site if self.gains_in_every_lap(site)}
        return Rates(by_site, max(of_peak, sum(by_site.values())), steady)

    def gains_in_every_lap(self, site: Site | None) -> bool:
        return all(b.live.get(site, 0) > a.live.get(site, 0) for a, b in pairwise(self.first))


def _rises(sizes: list[int]) -> bool:
    """Whether its least rises from each quarter to the next, and passes what came first."""
    quarters = [sizes[len(sizes) * i // 4 : len(sizes) * (i + 1) // 4] for i in range(4)]
    lows = [min(quarter) for quarter in quarters]
    is_level = len(quarters[3]) > 8 and len(set(sizes[-len(quarters[3]) // 2 :])) == 1
    steady = all(a < b for a, b in pairwise(lows)) and lows[3] > max(quarters[0])
    return steady and not (is_level and len(set(quarters[1])) == len(quarters[1]))


class Ballast:
    """What skipped iterations would have left. It goes when its line's real memory goes."""

    def __init__(self) -> None:
        self._extra: dict[Site | None, tuple[float, int]] = {}  # with what was live then

    def add(self, site: Site | None, nbytes: float, live: int) -> None:
        self._extra[site] = self._extra.get(site, (0, 0))[0] + nbytes, live

    def drop(self, site: Site | None) -> None:
        self._extra.pop(site, None)

    def __bool__(self) -> bool:
        return bool(self._extra)

    def total(self, live: Live) -> int:
        for site, (_, before) in list(self._extra.items()):
            if live.get(site, 0) < before / 2:
                self.drop(site)
        return round(sum(extra for extra, _ in self._extra.values()))

    def on_top_of(self, live: Live) -> Live:
        self.total(live)
        return {**live, **{s: live.get(s, 0) + round(e) for s, (e, _) in self._extra.items()}}


class Leftovers:
    """What rare work leaves each time, as seen in the iterations that a thinned loop visits."""

    def __init__(self) -> None:
        self.is_unsure = False  # about the kind of the last one
        self._live: Live | None = None
        self._gains: dict[Hashable, list[Live]] = {}

    def add(self, kind: Hashable, live: Live, usual: Container[Site | None]) -> None:
        """`usual` are the lines that grow in ordinary iterations."""
        before, self._live, self.is_unsure = self._live, dict(live), False
        if before is not None and kind:
            gains = self._gains.setdefault(kind, [])
            gains.append({s: n - before.get(s, 0) for s, n in live.items() if s not in usual})
            self.is_unsure = len(gains) < _SEEN and bool(_steady(gains))

    def of(self, kind: Hashable) -> Live:
        gains = self._gains.get(kind, [])
        return _steady(gains) if len(gains) >= _SEEN else {}


def _steady(gains: list[Live]) -> Live:
    least = {site: min(each.get(site, 0) for each in gains) for site in gains[0]}
    return {site: nbytes for site, nbytes in least.items() if nbytes > 0}
