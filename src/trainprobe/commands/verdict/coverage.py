"""Says in words how much of the program a verdict is about, and what was assumed."""

from trainprobe.records.activity import Activity
from trainprobe.records.loops import Data, Loop
from trainprobe.records.notices import Notice
from trainprobe.records.record import Record
from trainprobe.records.wording import count, listed

_LISTED = 3
_MOST_UNRUN = 30


def covers(record: Record, activity: Activity) -> str:
    sentences = [_work(activity)]
    if record.ending == "stopped":
        place = f" at {activity.stopped_at}" if activity.stopped_at else ""
        sentences.append(f"Stopped{place} because {record.detail}; nothing after that was run.")
    elif record.ending == "finished":
        sentences.append("The program ran to its end.")
    if cuts := [_cut(loop) for loop in activity.loops if loop.cut]:
        sentences.append(f"Thinned once its time was up: {listed(cuts)}.")
    if unrun := unrun_lines(record, activity):
        sentences.append(f"These lines never ran: {listed(unrun, _MOST_UNRUN)}.")
    if activity.failures and record.ending != "oom":
        place = f" at {activity.failures[-1].site}" if activity.failures[-1].site else ""
        sentences.append(
            f"It caught an out-of-memory error{place}; the verdict is on what followed."
        )
    return " ".join(sentences)


def is_partial_run(record: Record, activity: Activity) -> bool:
    return activity.shortened or record.ending != "finished"


def unrun_lines(record: Record, activity: Activity) -> list[str]:
    """Those that might take memory in the real run. The likeliest to run there come first."""
    is_partial = is_partial_run(record, activity)
    unrun = [b for b in activity.branches if not b.is_harmless and (is_partial or b.is_guessed)]
    unrun.sort(key=lambda branch: (not branch.is_guessed, not branch.is_at_a_limit))
    return list(dict.fromkeys(map(str, unrun)))


def not_reached(record: Record, activity: Activity) -> list[str]:
    """The phases that a full run might have and this one did not show."""
    if not activity.backwards or (record.ending == "finished" and not activity.shortened):
        return []
    seen = {span.phase for span in activity.spans}
    missing = [phase for phase in ("evaluation", "saving") if phase not in seen]
    passes = [loop.passes for loop in activity.loops if loop.kind == "loader" and loop.trains]
    has_epochs = bool(passes) and (activity.epochs or 2) > 1 and record.ending != "finished"
    return missing + ["second epoch"] * (has_epochs and max(passes) < 2)


def assumptions(activity: Activity) -> list[Notice]:
    repeated = (data for data in activity.data if data.repeated and not data.may_hide_more)
    found = [Notice("coverage", text) for data in repeated if (text := _repeated(data))]
    for kind, text in (
        (
            "shape",
            "Some shapes depend on values that were not computed, so plausible ones were used",
        ),
        ("branch", "The program read values that were not computed, and got plausible ones"),
    ):
        if places := guessed_places(activity, kind):
            found.append(Notice("guess", f"{text} ({places}). --values real computes them."))
    return found


def guessed_places(activity: Activity, kind: str) -> str:
    guesses = (guess for guess in activity.guesses if guess.kind == kind)
    places = [
        g.operator.removeprefix("aten::") + (f" at {g.site}" if g.site else "") for g in guesses
    ]
    return listed(list(dict.fromkeys(places)), _LISTED)


def share_read(data: Data) -> str:
    """As in "120 of 5,000 batches (2%)"."""
    if data.share is None:
        return f"{data.read:,.0f} batches"
    percent = f"{data.share:.0%}" if data.share >= 0.01 else "under 1%"
    if data.read % 1:  # only the first samples of some were decoded
        return f"{percent} of the samples in {data.batches:,} batches"
    return f"{data.read:,.0f} of {data.batches:,} batches ({percent})"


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


def _cut(loop: Loop) -> str:
    what, unit = ("loader", "batches") if loop.kind == "loader" else ("loop", "iterations")
    place = f" at {loop.site}" if loop.site else ""
    total = "" if loop.is_open_ended else f" of {loop.iterations:,}"
    return f"the {what}{place} ({loop.ran:,}{total} {unit})"


def _repeated(data: Data) -> str:
    place = f" at {data.site}" if data.site else ""
    if data.share != 1:
        return (
            f"The loader{place} stacks samples of one shape, so {share_read(data)} were read and "
            "copies stood in for the rest."
        )
    if data.varies:
        return (
            f"Batch shapes vary in the loader{place}. All were read once, and later epochs "
            "repeated some of them, the largest included."
        )
    return ""
