"""The least memory that a run works in. Its peak also holds cached blocks, which would give way."""

from weakref import WeakKeyDictionary

from trainprobe.commands.verdict.error import safe_margin
from trainprobe.gpu.allocator.rerun import Rerun
from trainprobe.records.activity import Activity
from trainprobe.records.results import Fit

_RESOLUTION = 0.001
_TELLING = 0.4  # of the card; a smaller run says little about where the limit is
_ALIKE = 0.02  # the reserved peaks of the run and of its record
_reruns: WeakKeyDictionary[Activity, Rerun] = WeakKeyDictionary()


def least_room(fit: Fit, activity: Activity, above: int = 0) -> int | None:
    """With the context. None if the record does not show it. It is known to fail with `above`."""
    if activity.failures or len({each.stream for each in activity.allocations}) != 1:
        return None  # it goes by what fails, or its frees wait for other streams
    allocated, reserved = fit.peak_allocated_bytes or 0, fit.peak_reserved_bytes or 0
    outside = (fit.peak_device_bytes or 0) - reserved
    rerun, seen = _rerun(activity), max(span.end.peak_reserved for span in activity.spans)
    again = rerun.reserved(None if above else activity.capacity - outside)
    if again is None or abs(again - seen) > _ALIKE * seen:
        return None  # its cache was filled by iterations that the record has dropped
    skipped = allocated - max(span.end.peak_allocated for span in activity.spans)
    low, high = max(allocated, above - outside) - skipped, again
    # First the amount that decides the verdict, which the resolution must not blur.
    middle = activity.capacity - safe_margin(activity, fit) - outside - skipped
    while high - low > _RESOLUTION * high:
        middle = middle if low < middle < high else (low + high) // 2
        low, high = (middle, high) if rerun.reserved(middle) is None else (low, middle)
    return max(min(high + skipped, reserved) + outside, above + 1)


def wanted_room(fit: Fit, activity: Activity) -> int:
    """About the capacity at which its verdict would be `fits`."""
    peak = fit.peak_device_bytes or 0
    high, margin = (fit.peak_device_range_bytes or (peak, peak))[1], safe_margin(activity, fit)
    if fit.needed_bytes:
        unhurried = max(span.end.peak_reserved + span.end.outside for span in activity.spans)
        return min(peak + margin, high + max(unhurried - peak, 0))
    least = least_room(fit, activity) if high > _TELLING * activity.capacity else None
    return min(high, least + margin) if least else high


def _rerun(activity: Activity) -> Rerun:
    """A verdict, a search and a remedy ask much the same of one run."""
    if activity not in _reruns:
        _reruns[activity] = Rerun(activity)
    return _reruns[activity]
