"""Memory over the run, thinned to a few hundred samples that keep every peak."""

import bisect

from trainprobe.commands.verdict.peak import CATEGORIES, categorizer, from_census
from trainprobe.records.activity import Activity
from trainprobe.records.results import Timeline

_SAMPLES = 300


def timeline(activity: Activity) -> Timeline:
    samples = _from_allocations(activity) if activity.allocations else _from_spans(activity)
    width = -(-len(samples) // _SAMPLES)
    buckets = (samples[start : start + width] for start in range(0, len(samples), width))
    kept = [max(bucket, key=lambda sample: sum(sample[2])) for bucket in buckets]
    return Timeline(
        [phase for phase, _, _ in kept],
        [device for _, device, _ in kept],
        {name: [sizes[i] for _, _, sizes in kept] for i, name in enumerate(CATEGORIES)},
    )


Sample = tuple[str, int, tuple[int, ...]]  # phase, bytes on the device, bytes by category


def _from_allocations(activity: Activity) -> list[Sample]:
    """The moment after each of the allocator's events."""
    category, slots = categorizer(activity), {name: i for i, name in enumerate(CATEGORIES)}
    events = [(change.tick, -1, change.size) for change in activity.segments]
    for allocation in activity.allocations:
        slot = slots[category(allocation)]
        events.append((allocation.born, slot, allocation.size))
        if allocation.died:
            events.append((allocation.died, slot, -allocation.size))
    events.sort()
    # Where calls were skipped, the allocations are not the real run's.
    spans = [span for span in activity.spans if span.begin.skips == span.end.skips]
    ends, sizes, reserved = [span.end.tick for span in spans], [0] * len(CATEGORIES), 0
    samples: list[Sample] = []
    for tick, slot, size in events:
        if slot < 0:
            reserved += size
            continue
        sizes[slot] += size
        span = spans[min(bisect.bisect_left(ends, tick), len(ends) - 1)]
        if span.begin.tick < tick <= span.end.tick:
            samples.append((span.phase, reserved + span.end.outside, tuple(sizes)))
    return samples


def _from_spans(activity: Activity) -> list[Sample]:
    """A real device is only read between phases."""
    samples: list[Sample] = []
    for index, span in enumerate(activity.spans):
        parts = from_census(activity.spans, index)
        sizes = tuple(parts.get(name, 0) for name in CATEGORIES)
        samples.append((span.phase, span.end.peak_reserved + span.end.outside, sizes))
    return samples
