"""What a busy machine does to a plan."""

from trainprobe.records.notices import Notice
from trainprobe.records.plan import Plan

_BUSY = 1.25  # times as long as with a core to itself


def allowing_for_load(plan: Plan, slowdown: float) -> Plan:
    """Other processes only ever add to a measured time, so the range grows at its fast end."""
    if slowdown < _BUSY or plan.total_seconds is None or plan.total_range_seconds is None:
        return plan
    predicted = (plan.gpu_only_seconds or 0) if plan.basis == "simulated" else 0
    doubtful = (plan.total_seconds - predicted) / plan.total_seconds * (1 - 1 / slowdown)
    low, high = plan.total_range_seconds
    plan.total_range_seconds = low * (1 - doubtful), high
    text = (
        f"This machine is busy: work took {slowdown:.1f} times as long as on a free core. The "
        "times that were measured on it may be too long, so the range is wider. Plan again when "
        "it is idle."
    )
    return plan.warned(Notice("time", text))
