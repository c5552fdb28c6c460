"""Follows the memory that a loop's iterations leave, and adds that of those which are skipped."""

from collections import Counter
from collections.abc import Mapping

from trainprobe.records.loops import Trend
from trainprobe.worker.devices.base import Device
from trainprobe.worker.observe.phases import Phases
from trainprobe.worker.pace.growth import Ballast, Rates
from trainprobe.worker.pace.laps import Kind
from trainprobe.worker.pace.passes import LONG, Family, Pass


class Projector:
    def __init__(self, device: Device, phases: Phases, passes: list[Pass]) -> None:
        """`passes` are those that are open."""
        self._device, self._phases, self._open = device, phases, passes
        self._ballast = Ballast()
        phases.on_peak = self._on_peak

    def lap(self, this: Pass, family: Family, kind: Kind) -> None:
        if this.cut:
            usual = family.rates.by_site if family.rates else {}
            family.leftovers.add(kind, self._device.live_by_site(), usual)
        elif this.series.is_due:
            if self._phases.current == "evaluation":  # one span, however many calls it has
                self._phases.split()
            this.series.add(this.at, self._ballast.on_top_of(self._device.live_by_site()))
        if this.laps == 1:
            self._first_lap(this, family)

    def _first_lap(self, this: Pass, family: Family) -> None:
        loop, live = family.loop, this.series.first[0].live if this.series.first else {}
        if loop.trend and family.opening is not None:
            site = loop.trend.site
            gained = live.get(site, 0) - family.opening.get(site, 0)
            expected = family.rates.by_site.get(site, 0) if family.rates else 0
            loop.trend.outlives = (
                0 < 0.75 * expected * loop.iterations / (loop.passes - 1) <= gained
            )
        family.opening = live

    def _rates(self, this: Pass) -> Rates | None:
        """A short pass goes by the long one before it, unless a queue has since filled."""
        family = this.family
        assert family is not None
        if family.rates is None or len(this.series.samples) >= LONG * 2:
            family.rates = this.series.rates() or family.rates
        elif len(this.series.first) > 1:
            for site in [
                s for s in family.rates.every_lap if not this.series.gains_in_every_lap(s)
            ]:
                self._ballast.drop(site)
                self._phases.retract()
                family.rates.by_site.pop(site, None)
        return family.rates if family.rates and family.rates.by_site else None

    def note_trend(self, this: Pass) -> Rates | None:
        if this.family is None:
            return None
        loop, rates = this.family.loop, self._rates(this)
        if rates is None:
            loop.trend = None
            return None
        site = max(rates.by_site, key=rates.by_site.__getitem__)
        if self._device.is_rebuilt(site):  # the old and the new then exist together
            rates.of_peak = max(rates.of_peak, rates.total + rates.by_site[site])
        outlives = bool(loop.trend and loop.trend.outlives)
        if outlives and self._ballast and loop.trend and loop.trend.site == site:
            return rates  # whole epochs may have been skipped since, which its count leaves out
        at = this.at, loop.iterations + this.at
        loop.trend = Trend(rates.total, rates.of_peak, site, this.series.recent_peak, *at, outlives)
        return rates

    def project(self, this: Pass, family: Family, count: int, mix: Mapping[Kind, float]) -> None:
        rates = self._rates(this) if this.skipped else self.note_trend(this)
        gains = Counter(
            {site: rate * count for site, rate in rates.by_site.items()} if rates else {}
        )
        rise = rates.of_peak * count if rates else 0.0
        for kind, number in mix.items():
            left = {site: nbytes * number for site, nbytes in family.leftovers.of(kind).items()}
            gains.update(left)
            rise += sum(left.values())
        if rise:
            live = self._device.live_by_site()
            self._phases.split()  # what ran so far stood without it
            for site, nbytes in gains.items():
                self._ballast.add(site, nbytes, live.get(site, 0))
            this.series.peak = round(this.series.recent_peak + rise)
            self._phases.project(this.series.peak)
            if rates is None:
                site, rate = gains.most_common(1)[0][0], rise / count
                at = this.at + count, family.loop.iterations + this.at + count
                family.loop.trend = Trend(rate, rate, site, this.series.peak, *at)

    def _on_peak(self, peak: int) -> int:
        extra = self._ballast.total(self._device.live_by_site()) if self._ballast else 0
        for each in self._open:
            if peak + extra > each.series.peak:
                each.series.peak = peak + extra
        return extra
