"""How far a real GPU's peak may be from the simulated one. docs/accuracy.md has the errors."""

from trainprobe.commands.verdict.peak import Peak
from trainprobe.records.activity import Activity
from trainprobe.records.results import Fit

RESERVED = 0.03  # buffers and orders of allocation that no rule knows
FRAGMENTATION = 1 / 3  # which block is free depends on the addresses that the driver hands out
ESTIMATED = 0.5  # of the largest buffer whose real size is private
CONTEXT = 64 << 20  # it differs with the driver and the kernels that get loaded
SPARED = 0.07  # of the card; with RESERVED, what measured caches have exceeded ours by
PINNED = 0.15  # of what comes and goes; a small block can keep a large segment from being released
COMPILED = 0.02  # docs/compile.md has the errors of the plan, and of cutting it into blocks
GUESSED_SHAPES = 0.10  # shapes that follow values change as a model learns
_LASTING = ("weights", "optimizer_state", "other")


def device_range(activity: Activity, peak: Peak) -> tuple[int, int]:
    # A workspace that has been given back is part of the fragmentation, so it counts only once.
    cached = peak.reserved - peak.allocated
    doubt = max(FRAGMENTATION * cached, ESTIMATED * activity.estimated_bytes)
    doubt += _besides_the_cache(activity, peak.allocated, peak.reserved)
    return round(max(peak.device - doubt, 0)), round(peak.device + doubt)


def safe_margin(activity: Activity, fit: Fit) -> int:
    """A program that runs with this much less memory does not need the cache that it filled."""
    allocated = fit.peak_allocated_bytes or 0
    passing = allocated - sum(fit.breakdown_bytes.get(name, 0) for name in _LASTING)
    doubt = max(ESTIMATED * activity.estimated_bytes, SPARED * activity.capacity, PINNED * passing)
    return round(doubt + _besides_the_cache(activity, allocated, activity.capacity))


def _besides_the_cache(activity: Activity, allocated: int, reserved: int) -> float:
    guessed = any(guess.kind == "shape" for guess in activity.guesses)
    share = GUESSED_SHAPES * guessed + COMPILED * bool(activity.compiled_calls)
    return CONTEXT + RESERVED * reserved + share * allocated
