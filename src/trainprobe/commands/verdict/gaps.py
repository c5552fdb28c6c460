"""What a verdict rests on that was skipped, projected or guessed, and could change it."""

from trainprobe.commands.verdict.coverage import is_partial_run, share_read, unrun_lines
from trainprobe.records.activity import Activity
from trainprobe.records.record import Record
from trainprobe.records.wording import listed

_NAMED = 2  # the headline is short, and `covers` names every place


def gaps_in_a_fit(record: Record, activity: Activity) -> list[str]:
    """Each is a clause. None means that the answer is complete."""
    is_partial = is_partial_run(record, activity)
    found = [_how_far(record, activity)] if is_partial else []
    if is_partial and not any(data.may_hide_more for data in activity.data):
        shares = sorted((d for d in activity.data if d.share), key=lambda data: data.share or 0)
        found += [f"saw {share_read(data)} of its data" for data in shares[:1] if data.share != 1]
    for data in activity.data:
        if data.may_hide_more and (data.repeated or is_partial) and data.read:
            place = f" of the loader at {data.site}" if data.site else ""
            found.append(f"saw {share_read(data)}{place}")
    if unrun := unrun_lines(record, activity):
        why = "" if is_partial else ", and that was decided by numbers that were made up"
        found.append(f"{listed(unrun, _NAMED)} never ran{why}")
    if activity.unsteady:
        places = listed([str(site or "a library") for site in activity.unsteady])
        found.append(f"the call at {places} changed at some point while it was being skipped")
    return found + activity.uncompiled[:1]


def gaps_in_an_oom(activity: Activity) -> list[str]:
    """An OOM that the program really met stands, whatever would have followed."""
    if not activity.shortened:
        return activity.uncompiled[:1]
    return [f"its loops had been thinned from {activity.thinned_from}, before it ran out"]


def _how_far(record: Record, activity: Activity) -> str:
    total = _steps_in_all(record, activity)
    if activity.backwards:
        ran = f"ran {activity.updates:,}"
        about = "about " * (activity.is_count_rough or record.ending != "finished")
        ran += f" of {about}{total:,} steps" if total else " steps of a run of unknown length"
    else:
        ran = f"ran {activity.forwards:,} forward passes"
    is_stopped = record.ending != "finished" and activity.stopped_at
    return ran + (f" and stopped at {activity.stopped_at}" if is_stopped else "")


def _steps_in_all(record: Record, activity: Activity) -> int | None:
    if any(loop.is_open_ended and loop.trains for loop in activity.loops):
        return None
    if record.ending == "finished":
        return max(activity.position.step, activity.updates)
    outermost = next((p for p in activity.loops if p.is_unfinished and p.parent is None), None)
    if outermost is None or not outermost.length or outermost.iterations < 2:
        return None
    return round(activity.position.step * outermost.length / outermost.iterations)
