"""Says in words how much of the program a verdict is about, and what was assumed."""

from trainprobe.commands.verdict.peak import second_epoch
from trainprobe.records.activity import Activity, Loop
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record
from trainprobe.records.wording import count, listed

_LISTED = 3


def covers(record: Record, activity: Activity) -> str:
    sentences = [_work(activity)]
    if record.ending == "stopped":
        place = f" at {activity.stopped_at}" if activity.stopped_at else ""
        sentences.append(f"Stopped{place} because {record.detail}; nothing after that was run.")
    elif record.ending == "finished":
        sentences.append("The program ran to its end.")
    if cuts := list(dict.fromkeys(map(_cut, _first_cuts(activity)))):
        sentences.append(f"Shortened once they repeated: {'; '.join(cuts)}.")
    if activity.failures and record.ending != "oom":
        place = f" at {activity.failures[-1].site}" if activity.failures[-1].site else ""
        sentences.append(
            f"It caught an out-of-memory error{place}; the verdict is on what followed."
        )
    return " ".join(sentences)


def not_reached(record: Record, activity: Activity) -> list[str]:
    """The phases that a full run might have and this one did not show."""
    if not activity.backwards or (record.ending == "finished" and not activity.shortened):
        return []
    seen = {span.phase for span in activity.spans}
    missing = [phase for phase in ("evaluation", "saving") if phase not in seen]
    has_epochs = any(loop.kind == "loader" and loop.trains for loop in activity.loops)
    has_epochs &= (activity.epochs or 2) > 1
    return missing + ["second epoch"] * (has_epochs and not second_epoch(activity))


def untaken_branches(record: Record, activity: Activity) -> list[str]:
    if record.ending == "finished" and not activity.shortened:
        return []
    return [place for place, taken in activity.branches.items() if not taken]


def untaken(record: Record, activity: Activity) -> list[Notice]:
    """A warning about branches that a full run may take, such as a periodic evaluation."""
    if not (places := untaken_branches(record, activity)):
        return []
    text = (
        f"The verdict leaves out the code under `if` at {', '.join(places)}: the shortened run "
        "never took that branch while training. To cover it, make it come within the first steps."
    )
    return [Notice("coverage", text)]


def assumptions(activity: Activity) -> list[Notice]:
    scans = (_scan(loop) for loop in _first_cuts(activity) if loop.kind == "loader")
    found = [Notice("coverage", text) for text in scans if text]
    for kind, text in (
        (
            "shape",
            "Some shapes depend on values that were not computed, so plausible ones were used",
        ),
        ("branch", "The program read values that were not computed, and got plausible ones"),
    ):
        guesses = [guess for guess in activity.guesses if guess.kind == kind]
        places = [
            g.operator.removeprefix("aten::") + (f" at {g.site}" if g.site else "") for g in guesses
        ]
        if places:
            text += f" ({listed(places, _LISTED)}). --values real computes them."
            found.append(Notice("guess", text))
    return found


def _work(activity: Activity) -> str:
    updates, passes = activity.updates, activity.backwards
    if not passes:
        if not activity.forwards:
            return "No model was called, so this covers only the tensors that the program made."
        return f"Inference only: {count(activity.forwards, 'forward pass')} and no training step."
    text = f"Watched {count(updates, 'optimizer update')}"
    if passes != updates:
        text += f" over {count(passes, 'backward pass')}"
    if activity.skipped_updates:
        text += f", with {count(activity.skipped_updates, 'step')} skipped by the GradScaler"
    if updates < 2 and activity.optimizers:
        text += (
            "; a longer run needs more, as optimizer state first meets activations in the second"
        )
    return f"{text}."


def _first_cuts(activity: Activity) -> list[Loop]:
    loops: dict[object, Loop] = {}
    for loop in activity.loops:
        if loop.cut and loop.kind != "steps":
            loops.setdefault((loop.site, loop.source), loop)
    return list(loops.values())


def _cut(loop: Loop) -> str:
    what, unit = ("loader", "batches") if loop.kind == "loader" else ("loop", "iterations")
    place = f" at {loop.site}" if loop.site else ""
    total = f" of {loop.length:,}" if loop.length else ""
    return f"the {what}{place} ({len(loop.laps)}{total} {unit})"


def _scan(loop: Loop) -> str:
    place = f" at {loop.site}" if loop.site else ""
    if not loop.varies and loop.scanned <= len(loop.laps) + 1:
        return ""
    seen = f"{loop.scanned:,} batches"
    if loop.length:
        seen = f"{loop.scanned:,} of {loop.length:,} batches ({loop.scanned / loop.length:.0%})"
    if not loop.varies:
        text = f"The loader{place} gave one shape in {seen}; the rest are assumed alike."
        return "" if loop.scanned == loop.length else text
    rest = "" if loop.scanned == loop.length else " A larger one may be among the rest."
    return f"Batch shapes vary in the loader{place}. Scanned {seen} and ran the largest.{rest}"
