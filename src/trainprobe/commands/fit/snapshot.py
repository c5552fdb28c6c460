"""A simulated run in PyTorch's memory-snapshot format, for pytorch.org/memory_viz."""

from typing import Any

from trainprobe.records.activity import Activity, Allocation


def snapshot(activity: Activity) -> dict[str, Any]:
    stacks: dict[object, list[dict[str, Any]]] = {}

    def frames(allocation: Allocation) -> list[dict[str, Any]]:
        """Innermost first. Equal stacks are one object, which keeps the pickle small."""
        site = allocation.site
        if site not in stacks:
            lines = () if site is None else site.stack or (site,)
            stacks[site] = [{"filename": s.file, "line": s.line, "name": s.function} for s in lines]
        return stacks[site]

    events = [
        (c.tick, _event(_segment_action(activity, c.size), c.address, abs(c.size), c.stream, []))
        for c in activity.segments
    ]
    for a in activity.allocations:
        actions = [(a.born, "alloc")] + [(a.died, step) for step in _FREE if a.died]
        events += [
            (tick, _event(action, a.address, a.requested, a.stream, frames(a)))
            for tick, action in actions
        ]
    events.sort(key=lambda event: event[0])  # stable, so a segment comes before its first block
    live = {a.address: frames(a) for a in activity.allocations if a.died is None}
    segments = []
    for segment in activity.final_segments:
        blocks = [b | {"frames": live.get(b["address"], [])} for b in segment["blocks"]]
        segments.append(segment | {"frames": [], "blocks": blocks})
    trace = [event | {"time_us": tick} for tick, event in events]
    return {"segments": segments, "device_traces": [trace], "external_annotations": []}


_FREE = ("free_requested", "free_completed")


def _segment_action(activity: Activity, size: int) -> str:
    if any(segment.get("is_expandable") for segment in activity.final_segments[:1]):
        return "segment_map" if size > 0 else "segment_unmap"
    return "segment_alloc" if size > 0 else "segment_free"


def _event(action: str, address: int, size: int, stream: int, frames: Any) -> dict[str, Any]:
    return {"action": action, "addr": address, "size": size, "stream": stream, "frames": frames}
