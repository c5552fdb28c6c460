"""How far a real GPU's peak may be from the simulated one."""

from trainprobe.analysis.peak import Peak
from trainprobe.data.activity import Activity

# Shares of the reserved peak, from the errors in docs/accuracy.md.
BELOW = 0.04
ABOVE = 0.05
CONTEXT = 64 << 20  # it differs with the driver and the kernels that get loaded
GUESSED_SHAPES = 0.10  # shapes that follow values change as a model learns


def device_range(activity: Activity, peak: Peak) -> tuple[int, int]:
    guessed = any(guess.kind == "shape" for guess in activity.guesses)
    doubt = CONTEXT + activity.estimated_bytes / 2 + guessed * GUESSED_SHAPES * peak.allocated
    low = max(peak.device - BELOW * peak.reserved - doubt, 0)
    return round(low), round(peak.device + ABOVE * peak.reserved + doubt)
