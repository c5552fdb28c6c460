"""Every way in which a verdict may change once it has been judged. Each gives a new answer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from trainprobe.records.notices import Notice, kind_of
from trainprobe.records.results import Fit

Answer = TypeVar("Answer", bound=Fit)

_MEMORY_FIELDS = (
    "verdict", "reason", "peak_allocated_bytes", "peak_reserved_bytes", "peak_device_bytes",
    "peak_device_range_bytes", "headroom_bytes", "needed_bytes", "oom_line", "peak_phase",
    "breakdown_bytes", "growth", "complete", "incomplete_reasons",
)  # fmt: skip


def undecided(fit: Answer, reason: str) -> Answer:
    """The run cannot answer the question. An OOM that was seen still stands."""
    return (
        fit
        if fit.verdict == "oom"
        else replace(fit, verdict="unknown", reason=reason, complete=False)
    )


def outgrown(fit: Answer, reason: str = "") -> Answer:
    """What was run fits, but a run as long as the one asked about does not."""
    return replace(fit, verdict="oom", reason=reason) if fit.verdict == "fits" else fit


def relieved(fit: Fit, why: Notice) -> Fit:
    """Its cache fills the card, but would give way."""
    low, high = fit.peak_device_range_bytes or (0, 0)
    bounded = low, min(high, fit.capacity_bytes or high)
    return replace(fit, verdict="fits", peak_device_range_bytes=bounded).assuming(why)


def overrun(fit: Answer, reason: str, is_projected: bool) -> Answer:
    """The machine around the card is too small. A card that is too small is named first."""
    if fit.verdict == "oom":
        return replace(fit, reason=f"{fit.reason} {reason}")
    if fit.verdict == "unknown":
        return fit
    fit = replace(fit, verdict="oom", reason=reason)
    return with_gaps(fit, ["the figure for the host is projected"] * is_projected)


def with_gaps(fit: Answer, reasons: Sequence[str]) -> Answer:
    """The verdict rests on more than was seen."""
    if not reasons:
        return fit
    return replace(fit, complete=False, incomplete_reasons=[*fit.incomplete_reasons, *reasons])


def with_gaps_of(fit: Fit, others: Iterable[Fit]) -> Fit:
    """One card's or rank's answer stands for all, so a yes is only as complete as theirs."""
    gaps = [text for each in others for text in each.incomplete_reasons]
    return with_gaps(fit, gaps[:1]) if fit.complete and fit.verdict != "oom" else fit


def with_capacity(fit: Fit, capacity: int) -> Fit:
    """A run that was measured under a cap, judged against all of the device's memory."""
    if fit.verdict not in ("fits", "tight"):
        return replace(fit, capacity_bytes=capacity)
    spare = capacity - (fit.peak_device_bytes or 0)
    fit = replace(fit, capacity_bytes=capacity, headroom_bytes=spare)
    return replace(fit, verdict="fits" if spare >= 0 else "tight")


def with_memory_of(fit: Fit, other: Fit) -> Fit:
    """`other` is the same run, judged at another length."""
    if fit.verdict == "oom" and other.verdict == "tight":  # the run may have had no limit
        return fit
    warnings = [text for text in fit.warnings if kind_of(text) != "growth"]
    warnings += [text for text in other.warnings if kind_of(text) == "growth"]
    memory = {name: getattr(other, name) for name in _MEMORY_FIELDS}
    return replace(fit, warnings=warnings, **memory)
