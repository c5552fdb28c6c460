"""The peak of a run, and what it is made of."""

import bisect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from trainprobe.records.activity import Activity, Allocation, Reading, Span
from trainprobe.records.results import PeakPhase, PhaseMemory, Share

CATEGORIES = ("weights", "gradients", "optimizer_state", "activations", "temporaries", "other")

_LISTED = 5
_PHASE_NAMES = {
    "inputs": "inputs",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer step",
    "evaluation": "evaluation",
    "saving": "saving",
    "between epochs": "between epochs",
    "after training": "after training",
}
_PEAK_PHASES: dict[str, PeakPhase] = {"inputs": "forward", "saving": "optimizer"}


@dataclass(frozen=True)
class Peak:
    allocated: int
    reserved: int
    outside: int
    phase: PeakPhase
    span: int  # an index into Activity.spans

    @property
    def device(self) -> int:
        return self.reserved + self.outside


def find_peak(activity: Activity, first_span: int = 0) -> Peak:
    spans = activity.spans[first_span:]
    highest = max(range(len(spans)), key=lambda i: spans[i].end.peak_allocated)
    return Peak(
        spans[highest].end.peak_allocated,
        max(span.end.peak_reserved for span in spans),
        max(span.end.outside for span in spans),
        peak_phase(spans[highest].phase),
        first_span + highest,
    )


def peak_phase(phase: str) -> PeakPhase:
    return _PEAK_PHASES.get(phase, phase)  # type: ignore[arg-type]


def live_at_peak(activity: Activity, peak: Peak) -> list[Allocation]:
    """The allocations that were alive at the fullest moment of the peak's span."""
    begin, end = activity.spans[peak.span].begin.tick, activity.spans[peak.span].end.tick
    changes = [(a.born, a.size) for a in activity.allocations if begin < a.born <= end]
    changes += [(a.died, -a.size) for a in activity.allocations if a.died and begin < a.died <= end]
    level, best, moment = 0, 0, begin
    for tick, size in sorted(changes):
        level += size
        if level > best:
            best, moment = level, tick
    return [a for a in activity.allocations if a.born <= moment and (a.died or moment + 1) > moment]


def categorizer(activity: Activity) -> Callable[[Allocation], str]:
    """Says which of CATEGORIES an allocation belongs to."""
    ends = [span.end.tick for span in activity.spans]

    def category(allocation: Allocation) -> str:
        if allocation.role:
            return "temporaries" if allocation.role == "workspace" else allocation.role
        index = min(bisect.bisect_left(ends, allocation.born), len(ends) - 1)
        phase, died = activity.spans[index].phase, allocation.died
        if phase == "setup":  # the first batch goes with its step; data sets and copies stay
            stays = died is None or died > ends[min(index + 6, len(ends) - 1)]
            return "other" if stays or died <= ends[index] else "activations"  # type: ignore[operator]
        kept = died is None or died > ends[index]
        if phase in ("between epochs", "after training"):
            return "other" if kept else "temporaries"
        if phase in ("inputs", "evaluation") or (phase == "forward" and kept):
            return "activations"
        recomputed = phase == "backward" and allocation.module
        return "activations" if recomputed else "temporaries"

    return category


def breakdown(activity: Activity, peak: Peak, live: list[Allocation]) -> dict[str, int]:
    """Bytes by category, adding up to the peak on the device."""
    sizes: Counter[str] = Counter()
    if activity.allocations:
        category = categorizer(activity)
        for allocation in live:
            sizes[category(allocation)] += allocation.size
    else:
        sizes.update(from_census(activity.spans, peak.span))
    parts = {name: sizes[name] for name in CATEGORIES}
    # Free space inside and between the allocator's blocks, at the time of the peak or later.
    return parts | {"fragmentation": peak.reserved - sum(parts.values()), "context": peak.outside}


def from_census(spans: list[Span], index: int) -> dict[str, int]:
    """A real device gives only totals, so the parts come from the ends of the span."""
    span = spans[index]
    in_backward = span.phase == "backward" and index > 0
    moment = spans[index - 1] if in_backward else span
    parts, left = {}, span.end.peak_allocated
    for role in ("weights", "optimizer_state", "gradients"):
        parts[role] = min(moment.census.get(role, 0), left)
        left -= parts[role]
    untagged = max(moment.end.allocated - sum(moment.census.values()), 0)
    activations = left if span.phase == "evaluation" else min(untagged, left)
    return parts | {"activations": activations, "temporaries": left - activations}


def largest(live: list[Allocation], name_of: Callable[[Allocation], str]) -> list[Share]:
    sizes: Counter[str] = Counter()
    for allocation in live:
        if name := name_of(allocation):
            sizes[name] += allocation.size
    return [Share(name, size) for name, size in sizes.most_common(_LISTED)]


def largest_lines(activity: Activity, live: list[Allocation]) -> list[Share]:
    """A library's own line says more than the user's one call of it, except for loading weights."""
    backward = [(s.begin.tick, s.end.tick) for s in activity.spans if s.phase == "backward"]

    def line(allocation: Allocation) -> str:
        site = allocation.site
        if site is None or not site.within or allocation.role == "weights":
            return str(site or "")
        begin, end = (
            backward[bisect.bisect(backward, (allocation.born,)) - 1] if backward else (0, 0)
        )
        if begin < allocation.born <= end and not allocation.module:
            return "the backward pass"  # whose line is only where the library starts it
        return re.split(r"(?:site|dist)-packages[\\/]", site.within)[-1]

    return largest(live, line)


def largest_modules(live: list[Allocation]) -> list[Share]:
    """At the shallowest level of the model that tells its parts apart."""
    shares: list[Share] = []
    for depth in range(2, 8):
        shares = largest(live, lambda a: ".".join(a.module.split(".")[:depth]))  # noqa: B023
        if shares and shares[0].bytes <= 0.6 * sum(a.size for a in live if a.module):
            break
    return shares


def phase_table(activity: Activity, first_span: int = 0) -> list[PhaseMemory]:
    setup = [span for span in activity.spans if span.phase == "setup"] or activity.spans[:1]
    loaded = activity.loaded or setup[-1].end
    rows = [PhaseMemory("model loaded", loaded.allocated, _fullest(setup).peak_allocated)]
    counted = activity.spans[first_span:]
    highest = _fullest(counted).peak_allocated
    for phase, name in _PHASE_NAMES.items():
        spans = [span for span in counted if span.phase == phase]
        if phase == "inputs" and not spans and len(activity.spans) > 1:
            spans = setup
        # What the program does outside its steps is only worth a row where it takes the most.
        is_idle = phase in ("between epochs", "after training")
        if spans and not (is_idle and _fullest(spans).peak_allocated < highest):
            rows.append(
                PhaseMemory(name, _fullest(spans).allocated, _fullest(spans).peak_allocated)
            )
    if later := [span for span in counted if span.is_later_epoch]:
        end = _fullest(later)
        rows.append(PhaseMemory("second epoch", later[-1].end.allocated, _with_estimate(end)))
    return rows


def _fullest(spans: list[Span]) -> Reading:
    """Of those that ran in full, if any did."""
    ends = [
        span.end for span in spans if span.is_exact or span.end.peak_allocated > span.end.projected
    ]
    ends = ends or [span.end._replace(peak_allocated=_with_estimate(span.end)) for span in spans]
    return max(ends, key=lambda end: (end.peak_allocated, end.allocated))


def _with_estimate(end: Reading) -> int:
    return max(end.peak_allocated, end.projected)


def projected_peak(activity: Activity, first_span: int = 0) -> Span:
    """The span in which skipped calls and iterations would have taken memory highest."""
    return max(activity.spans[first_span:], key=lambda span: span.end.projected)
