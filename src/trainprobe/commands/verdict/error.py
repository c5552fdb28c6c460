"""How far a real GPU's peak may be from the simulated one. docs/accuracy.md has the errors."""

from trainprobe.commands.verdict.peak import Peak
from trainprobe.records.activity import Activity

RESERVED = 0.03  # buffers and orders of allocation that no rule knows
FRAGMENTATION = 1 / 3  # which block is free depends on the addresses that the driver hands out
ESTIMATED = 0.5  # of the largest buffer whose real size is private
CONTEXT = 64 << 20  # it differs with the driver and the kernels that get loaded
COMPILED = 0.02  # docs/compile.md has the errors of the plan, and of cutting it into blocks
GUESSED_SHAPES = 0.10  # shapes that follow values change as a model learns


def device_range(activity: Activity, peak: Peak) -> tuple[int, int]:
    guessed = any(guess.kind == "shape" for guess in activity.guesses)
    # A workspace that has been given back is part of the fragmentation, so it counts only once.
    cached = peak.reserved - peak.allocated
    doubt = max(FRAGMENTATION * cached, ESTIMATED * activity.estimated_bytes)
    doubt += CONTEXT + RESERVED * peak.reserved + GUESSED_SHAPES * peak.allocated * guessed
    doubt += COMPILED * peak.allocated * bool(activity.compiled_calls)
    return round(max(peak.device - doubt, 0)), round(peak.device + doubt)
